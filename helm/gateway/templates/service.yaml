{{- if include "sidecar.ingestPort" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gateway.name" . }}
  labels:
    {{- include "gateway.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "gateway.labels" . | nindent 4 }}
  ports:
    - name: {{ include "sidecar.ingestScheme" . }}
      port: {{ .Values.service.port }}
      targetPort: sidecar-ingest
{{- end }}
