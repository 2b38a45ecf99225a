{{/* Where rows wait: nats, claimTemplate, existingClaim or emptyDir. It fails unless the user has chosen. */}}
{{- define "sidecar.storage" -}}
{{- $storage := .Values.sidecar.storage -}}
{{- if dig "nats" "url" "" .Values.sidecar.settings -}}
  nats
{{- else if and $storage.claimTemplate.size $storage.existingClaim -}}
  {{- fail "sidecar.storage: set claimTemplate.size or existingClaim, not both" -}}
{{- else if $storage.claimTemplate.size -}}
  claimTemplate
{{- else if $storage.existingClaim -}}
  existingClaim
{{- else if $storage.acceptDataLoss -}}
  emptyDir
{{- else -}}
  {{- fail "rows that wait in a pod would be lost with it. Set sidecar.settings.nats.url, sidecar.storage.claimTemplate.size or sidecar.storage.existingClaim; or set sidecar.storage.acceptDataLoss to true" -}}
{{- end -}}
{{- end }}

{{/* Mistakes that the schema cannot explain, and that would otherwise show only as a crashing pod. */}}
{{- define "sidecar.check" -}}
{{- $settings := .Values.sidecar.settings -}}
{{- $server := $settings.server -}}
{{- $external := eq (include "sidecar.storage" .) "nats" -}}
{{- if and $external (not $settings.nats.namespace) -}}
  {{- fail "sidecar.settings.nats.namespace is required with url: sidecars that share it share their lanes" -}}
{{- end -}}
{{- if and (not $external) (ne ($server.role | default "all") "all") -}}
  {{- fail "sidecar.settings.server.role runs one half alone, so the halves need sidecar.settings.nats.url to meet" -}}
{{- end -}}
{{- if and (eq (include "sidecar.opsScheme" .) "https") (ne (include "sidecar.ingestScheme" .) "https") -}}
  {{- fail "sidecar.settings.server.ops_tls needs a certificate: set sidecar.tlsSecret" -}}
{{- end -}}
{{- range list "data_dir" "name" "ops_token_file" -}}
  {{- if hasKey $server . -}}
    {{- fail (printf "sidecar.settings.server.%s is the chart's to choose: remove it" .) -}}
  {{- end -}}
{{- end -}}
{{- if eq (include "sidecar.storage" .) "claimTemplate" -}}
  {{- include "sidecar.checkBudgets" . -}}
{{- end -}}
{{- $exposed := and (include "sidecar.ingestPort" .) (regexMatch "^(0\\.0\\.0\\.0|\\[::\\]):" $server.listen) -}}
{{- range $name, $tenant := merge (dict "default" dict) (deepCopy ($settings.tenants | default dict)) -}}
  {{- if not (or (dig "clickhouse" "url" "" $tenant) (dig "clickhouse" "url" "" $settings)) -}}
    {{- fail "sidecar.settings.clickhouse.url is required" -}}
  {{- end -}}
  {{- if kindIs "string" (get ($tenant.jwt | default dict) "secret" | default nil) -}}
    {{- fail (printf "sidecar.settings.tenants.%s.jwt.secret would be readable in a ConfigMap. Put it in a Secret, and write secret: {secretKeyRef: {name: NAME, key: KEY}}" $name) -}}
  {{- end -}}
  {{- if and $exposed (not (or $tenant.keys $tenant.keys_file $tenant.jwt $tenant.allow_anonymous)) -}}
    {{- fail (printf "any pod could write as tenant %s. Under sidecar.settings.tenants.%s, set keys: {secretKeyRef: {name: NAME, key: KEY}}, or allow_anonymous: true if that is meant" $name $name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* On a volume smaller than the budgets, one stuck table could fill the disk that the others need. */}}
{{- define "sidecar.checkBudgets" -}}
{{- $settings := .Values.sidecar.settings -}}
{{- $size := .Values.sidecar.storage.claimTemplate.size -}}
{{- $total := 0 -}}
{{- range $tenant := merge (dict "default" dict) (deepCopy ($settings.tenants | default dict)) -}}
  {{- range $section, $default := dict "queue" "10GiB" "dead_letters" "1GiB" -}}
    {{- $budget := coalesce (dig $section "max_bytes" "" $tenant) (dig $section "max_bytes" "" $settings) $default -}}
    {{- $total = add $total (include "sidecar.bytes" $budget) -}}
  {{- end -}}
{{- end -}}
{{- if gt (int64 $total) (include "sidecar.bytes" $size | int64) -}}
  {{- fail (printf "the tenants' budgets come to %.2fGi, but sidecar.storage.claimTemplate.size is %s. Raise the size, or lower queue.max_bytes and dead_letters.max_bytes under sidecar.settings" (divf $total 1073741824) $size) -}}
{{- end -}}
{{- end }}
