{{/* Values that would break a promise, or leave rows where no pod delivers them. */}}
{{- define "gateway.check" -}}
{{- $storage := include "sidecar.storage" . -}}
{{- $replicas := int (include "gateway.replicas" .) -}}
{{- if eq $storage "existingClaim" -}}
  {{- fail "each pod of a gateway needs a volume of its own: use sidecar.storage.claimTemplate" -}}
{{- end -}}
{{- if and (ne $storage "nats") (gt $replicas 1) (not .Values.independentPods) -}}
  {{- fail "pods on embedded NATS do not see each other's rows, so a retry could land twice and a statement could miss rows. Set replicas to 1, or share NATS with sidecar.settings.nats.url; or set independentPods to true if you accept that" -}}
{{- end -}}
{{- /* With no replicas the gateway is only stopped, and its claims are checked when it is started again. */ -}}
{{- if gt $replicas 0 -}}
  {{- include "gateway.checkClaims" (list . (eq $storage "claimTemplate" | ternary $replicas 0)) -}}
{{- end -}}
{{- end }}

{{/* Takes (list root count), where the claims numbered below the count will have a pod. */}}
{{- define "gateway.checkClaims" -}}
{{- $root := index . 0 -}}
{{- $count := index . 1 -}}
{{- $prefix := printf "sidecar-data-%s-" (include "gateway.name" $root) -}}
{{- range (lookup "v1" "PersistentVolumeClaim" $root.Release.Namespace "").items -}}
  {{- $number := trimPrefix $prefix .metadata.name -}}
  {{- $isOurs := and (hasPrefix $prefix .metadata.name) (regexMatch "^[0-9]+$" $number) -}}
  {{- if and $isOurs (ge (atoi $number) $count) (not .metadata.deletionTimestamp) -}}
    {{- fail (printf "the claim %s may hold rows, and these values leave it without a pod to deliver them. To keep its pod, stay on sidecar.storage.claimTemplate with replicas: %d (above 1, also independentPods: true). Or drain the pod and delete the claim first: see \"Removing a pod\" in docs/deployment.md" .metadata.name (add1 (atoi $number))) -}}
  {{- end -}}
{{- end -}}
{{- end }}
