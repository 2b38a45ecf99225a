{{/* From the values under `sidecar.settings` to the settings file, and the Secrets that it refers to. */}}

{{/* The user's settings and those that the chart chooses, as JSON. */}}
{{- define "sidecar.settings" -}}
{{- $settings := deepCopy .Values.sidecar.settings -}}
{{- /* On external NATS the data folder holds only the ops token, which need not outlive the pod. */ -}}
{{- $folder := eq (include "sidecar.storage" .) "nats" | ternary "/run/sidecar/data" "/var/lib/sidecar/data" -}}
{{- $_ := set $settings.server "data_dir" $folder -}}
{{- with .Values.sidecar.tlsSecret -}}
  {{- $_ := set $settings.server "cert_file" (dict "secretKeyRef" (dict "name" . "key" "tls.crt")) -}}
  {{- $_ := set $settings.server "key_file" (dict "secretKeyRef" (dict "name" . "key" "tls.key")) -}}
{{- end -}}
{{- toJson $settings -}}
{{- end }}

{{- define "sidecar.settingsFile" -}}
{{- range $title, $section := include "sidecar.settings" . | fromJson }}
[{{ $title }}]
  {{- range $key, $value := $section }}
    {{- with include "sidecar.toml.pair" (list $key $value) }}{{ nindent 0 . }}{{ end }}
  {{- end }}
{{ end -}}
{{- end }}

{{/* Takes (list key value). A reference to a Secret becomes the setting's `_file` twin. */}}
{{- define "sidecar.toml.pair" -}}
{{- $key := index . 0 -}}
{{- $value := index . 1 -}}
{{- if and (kindIs "map" $value) (hasKey $value "secretKeyRef") -}}
  {{- $key = printf "%s_file" (trimSuffix "_file" $key) -}}
  {{- $value = printf "/etc/sidecar/secrets/%s" (include "sidecar.secretPath" $value.secretKeyRef) -}}
{{- else if and $value (has $key (list "password" "token" "ops_token" "keys")) (not (kindIs "map" $value)) -}}
  {{- fail (printf "sidecar.settings: %s would be readable in a ConfigMap. Put it in a Secret, and write %s: {secretKeyRef: {name: NAME, key: KEY}}" $key $key) -}}
{{- end -}}
{{- if not (kindIs "invalid" $value) -}}
  {{- regexMatch "^[A-Za-z0-9_-]+$" $key | ternary $key (toJson $key) }} = {{ include "sidecar.toml.value" $value -}}
{{- end -}}
{{- end }}

{{/* Helm reads every number as a float, and toToml would write 2 as 2.0. JSON's scalars are valid TOML. */}}
{{- define "sidecar.toml.value" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . }}{{ $items = append $items (include "sidecar.toml.pair" (list $key $value)) }}{{ end -}}
  { {{- compact $items | join ", " -}} }
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $items = append $items (include "sidecar.toml.value" .) }}{{ end -}}
  [{{ join ", " $items }}]
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end }}

{{- define "sidecar.secretPath" -}}
{{- $help := "sidecar.settings: a secretKeyRef needs a name and a key" -}}
{{ required $help .name }}/{{ required $help .key }}
{{- end }}

{{/* A line of NAME/KEY for each reference at any depth of a value. */}}
{{- define "sidecar.secretPaths" -}}
{{- if and (kindIs "map" .) (hasKey . "secretKeyRef") -}}
  {{- include "sidecar.secretPath" .secretKeyRef | println -}}
{{- else if or (kindIs "map" .) (kindIs "slice" .) -}}
  {{- range . }}{{ if . }}{{ include "sidecar.secretPaths" . }}{{ end }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Takes an address. */}}
{{- define "sidecar.port" -}}
{{ splitList ":" . | last }}
{{- end }}

{{/* Empty under `role: deliver`, which does not listen there. */}}
{{- define "sidecar.ingestPort" -}}
{{- with .Values.sidecar.settings.server -}}
  {{- if ne (.role | default "all") "deliver" }}{{ include "sidecar.port" .listen }}{{ end -}}
{{- end -}}
{{- end }}

{{- define "sidecar.ingestScheme" -}}
{{- if or .Values.sidecar.tlsSecret .Values.sidecar.settings.server.cert_file }}https{{ else }}http{{ end -}}
{{- end }}

{{- define "sidecar.opsScheme" -}}
{{- if eq (toString .Values.sidecar.settings.server.ops_tls) "true" }}https{{ else }}http{{ end -}}
{{- end }}

{{/* Takes a size, as the settings or as Kubernetes write it: 1024, "10GiB" or "16Gi". */}}
{{- define "sidecar.bytes" -}}
{{- $text := toJson . | trimAll "\"" | nospace | lower | trimSuffix "b" -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 -}}
{{- mulf (regexFind "[0-9.]+" $text) (get $units (regexFind "[a-z]+" $text)) | int64 -}}
{{- end }}

{{- define "sidecar.drainSeconds" -}}
{{- $units := dict "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 -}}
{{- $seconds := 0 -}}
{{- range regexFindAll "[0-9.]+[a-z]+" (nospace .Values.sidecar.settings.server.drain_timeout) -1 -}}
  {{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- ceil $seconds | int -}}
{{- end }}
