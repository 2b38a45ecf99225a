{{/* The pieces of a pod. Each takes the root context of the chart that depends on this one. */}}

{{- define "sidecar.name" -}}
{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 55 | trimSuffix "-" }}-sidecar
{{- end }}

{{- define "sidecar.podLabels" -}}
ingest-sidecar: {{ include "sidecar.name" . | quote }}
{{- end }}

{{/* Replaces the pods when a setting changes that is read only at start. All others are reloaded. */}}
{{- define "sidecar.podAnnotations" -}}
{{- $settings := include "sidecar.settings" . | fromJson -}}
{{- $nats := omit ($settings.nats | default dict) "user" "password" "token" -}}
checksum/sidecar: {{ list $nats (pick $settings.server "listen" "ops_listen" "role" "workers" "cert_file" "key_file" "ops_tls") | toJson | sha256sum | quote }}
{{- end }}

{{/* The last 15 seconds are for the plugins and embedded NATS to stop. */}}
{{- define "sidecar.gracePeriod" -}}
{{ add .Values.sidecar.workloadStopSeconds (include "sidecar.drainSeconds" .) 15 }}
{{- end }}

{{/* Items of `initContainers`. The last is the sidecar, which starts before your containers and stops after them. */}}
{{- define "sidecar.initContainers" -}}
{{ include "sidecar.setupContainers" . }}
- restartPolicy: Always
  {{- include "sidecar.container" . | nindent 2 }}
  {{- /*
  The kubelet signals a native sidecar only once your containers have ended, which can be too late to drain.
  It runs this hook as soon as the pod is deleted. The hook leaves a timer behind, and so delays no stop.
  */}}
  lifecycle:
    preStop:
      exec:
        command:
          - sh
          - -c
          - (sleep "$1"; read -r pid <"$2"; kill "$pid") >/dev/null 2>&1 &
          - sh
          - {{ int .Values.sidecar.workloadStopSeconds | quote }}
          - /run/sidecar/pid
{{- end }}

{{- define "sidecar.setupContainers" -}}
{{- with .Values.sidecar.plugins.install }}
- name: sidecar-plugins
  args: {{ concat (list "pip" "install" "--user" "--no-cache-dir" "--no-warn-script-location") . | toJson }}
  {{- include "sidecar.common" $ | nindent 2 }}
{{- end }}
{{- end }}

{{- define "sidecar.container" -}}
{{- include "sidecar.check" . -}}
{{- $values := .Values.sidecar -}}
{{- $ingest := include "sidecar.ingestPort" . -}}
{{- $ops := include "sidecar.port" $values.settings.server.ops_listen -}}
{{- $opsScheme := include "sidecar.opsScheme" . | upper -}}
name: sidecar
args: [sidecar, serve, --pid-file, /run/sidecar/pid]
{{ include "sidecar.common" . }}
ports:
  - {name: sidecar-ops, containerPort: {{ $ops }}}
  {{- with $ingest }}
  - {name: sidecar-ingest, containerPort: {{ . }}}
  {{- end }}
startupProbe:
  {{- if $ingest }}
  {{- /* The ingest port opens once embedded NATS is up, and waits for no other. On loopback, only the pod itself can see it. */}}
  exec:
    command: [python, -S, -c, "import socket; socket.create_connection(('localhost', {{ $ingest }}))"]
  {{- else }}
  httpGet: {path: /livez, port: {{ $ops }}, scheme: {{ $opsScheme }}}
  {{- end }}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: {{ int $values.startupSeconds }}
livenessProbe:
  httpGet: {path: /livez, port: {{ $ops }}, scheme: {{ $opsScheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- if $values.readinessProbe }}
readinessProbe:
  httpGet: {path: /readyz, port: {{ $ops }}, scheme: {{ $opsScheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 5
{{- end }}
{{- end }}

{{/* What all of our containers share. None sets `command`, which would replace the image's init. */}}
{{- define "sidecar.common" -}}
{{- $values := .Values.sidecar -}}
{{- $repository := required "sidecar.image.repository is required: no image is published, so build the Dockerfile and push it" $values.image.repository -}}
image: {{ printf "%s:%s" $repository ($values.image.tag | default .Subcharts.sidecar.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext: {{ toJson $values.securityContext }}
resources: {{ toJson $values.resources }}
env:
  - {name: SIDECAR_CONFIG, value: /etc/sidecar/settings/sidecar.toml}
  - {name: PYTHONUSERBASE, value: /run/sidecar/plugins}
  {{- range $values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  {{- /* Whole folders: the kubelet does not update a file that is mounted by subPath. */}}
  - {name: sidecar-settings, mountPath: /etc/sidecar, readOnly: true}
  - {name: sidecar-run, mountPath: /run/sidecar}
  - {name: sidecar-tmp, mountPath: /tmp}
  {{- if ne (include "sidecar.storage" .) "nats" }}
  - {name: sidecar-data, mountPath: /var/lib/sidecar}
  {{- end }}
  {{- range $values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Items of `volumes`. */}}
{{- define "sidecar.volumes" -}}
{{- $values := .Values.sidecar -}}
{{- $storage := include "sidecar.storage" . -}}
- name: sidecar-settings
  projected:
    sources:
      - configMap:
          name: {{ include "sidecar.name" . }}
          items: [{key: sidecar.toml, path: settings/sidecar.toml}]
      {{- range include "sidecar.settings" . | fromJson | include "sidecar.secretPaths" | splitList "\n" | compact | uniq }}
      - secret:
          name: {{ dir . | quote }}
          items: [{key: {{ base . | quote }}, path: {{ printf "secrets/%s" . | quote }}}]
      {{- end }}
- {name: sidecar-run, emptyDir: {}}
- {name: sidecar-tmp, emptyDir: {}}
{{- if eq $storage "existingClaim" }}
- {name: sidecar-data, persistentVolumeClaim: {claimName: {{ quote $values.storage.existingClaim }}}}
{{- else if eq $storage "emptyDir" }}
{{- /* No sizeLimit: passing it evicts the pod, rows and all. The budgets bound it instead. */}}
- {name: sidecar-data, emptyDir: {}}
{{- end }}
{{- range $values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Items of a StatefulSet's `volumeClaimTemplates`. */}}
{{- define "sidecar.claimTemplates" -}}
{{- if eq (include "sidecar.storage" .) "claimTemplate" -}}
{{- with .Values.sidecar.storage.claimTemplate -}}
- metadata:
    name: sidecar-data
  spec:
    accessModes: [ReadWriteOnce]
    {{- with .storageClassName }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests:
        storage: {{ .size }}
{{- end -}}
{{- end -}}
{{- end }}
