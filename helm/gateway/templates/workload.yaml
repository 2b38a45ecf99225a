{{- $storage := include "sidecar.storage" . }}
{{- include "gateway.check" . }}
apiVersion: apps/v1
kind: {{ eq $storage "nats" | ternary "Deployment" "StatefulSet" }}
metadata:
  name: {{ include "gateway.name" . }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
spec:
  replicas: {{ include "gateway.replicas" . }}
  {{- if eq $storage "nats" }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  serviceName: {{ include "gateway.name" . }}
  podManagementPolicy: Parallel
  # A volume may hold rows that exist nowhere else.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  {{- with include "sidecar.claimTemplates" . }}
  volumeClaimTemplates:
    {{- nindent 4 . }}
  {{- end }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "gateway.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gateway.labels" . | nindent 8 }}
        {{- include "sidecar.podLabels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        kubectl.kubernetes.io/default-container: sidecar
        {{- include "sidecar.podAnnotations" . | nindent 8 }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ include "sidecar.gracePeriod" . }}
      # A Service whose name begins with "sidecar" would otherwise set variables that look like settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- $ownPods := dict "labelSelector" (dict "matchLabels" (include "gateway.labels" . | fromYaml)) }}
        {{- range .Values.topologySpreadConstraints }}
        - {{ merge (deepCopy .) $ownPods | toJson }}
        {{- end }}
      {{- with include "sidecar.setupContainers" . }}
      initContainers:
        {{- trim . | nindent 8 }}
      {{- end }}
      containers:
        - {{ include "sidecar.container" . | indent 10 | trim }}
          {{- with .Values.sidecar.workloadStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
        {{- range .Values.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        {{- include "sidecar.volumes" . | nindent 8 }}
