{{- if .Values.cluster.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "spacelet.labels" . | nindent 4 }}
spec:
  # The other servers need room for the sandboxes of the one that stops.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spacelet.labels" . | nindent 6 }}
{{- end }}
