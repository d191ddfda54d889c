apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "spacelet.labels" . | nindent 4 }}
spec:
  selector: {{- include "spacelet.labels" . | nindent 4 }}
  ports:
    - {name: api, port: 7820, targetPort: api}
