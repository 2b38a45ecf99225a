{{- $storage := include "sidecar.storage" . }}
{{- if and (eq $storage "existingClaim") (gt (int .Values.replicas) 1) }}
{{- fail "a data folder serves one pod. Set replicas to 1, or use sidecar.storage.claimTemplate" }}
{{- end }}
apiVersion: apps/v1
kind: {{ eq $storage "claimTemplate" | ternary "StatefulSet" "Deployment" }}
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if eq $storage "claimTemplate" }}
  serviceName: {{ .Release.Name }}
  volumeClaimTemplates:
    {{- include "sidecar.claimTemplates" . | nindent 4 }}
  {{- else if eq $storage "existingClaim" }}
  # The new pod cannot start until the old one has let go of the data folder.
  strategy:
    type: Recreate
  {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
        {{- include "sidecar.podLabels" . | nindent 8 }}
      annotations:
        {{- include "sidecar.podAnnotations" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ include "sidecar.gracePeriod" . }}
      enableServiceLinks: false
      securityContext:
        # Any group will do: it lets the sidecar write to its volume.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        {{- include "sidecar.initContainers" . | nindent 8 }}
      volumes:
        {{- include "sidecar.volumes" . | nindent 8 }}
      containers:
        - name: app
          image: {{ .Values.app.image }}
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while sleep 1; do
                curl -sS "$INGEST_URL/v1/ingest/events" -d '{"name": "tick", "value": 1}'
              done
          env:
            - name: INGEST_URL
              value: http://localhost:{{ include "sidecar.ingestPort" . }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10002
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
