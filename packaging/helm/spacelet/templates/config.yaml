# A Secret, since a policy may hold an upstream proxy's password.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-config
  labels: {{- include "spacelet.labels" . | nindent 4 }}
data:
  spacelet.toml: {{ .Values.config | b64enc | quote }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ $text | b64enc | quote }}
  {{- end }}
