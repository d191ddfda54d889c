{{- with .Values.ingress }}
{{- if .domain }}
{{- $hosts := list .domain (print "*." .domain) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  labels: {{- include "spacelet.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: {{ toJson $hosts }}
      secretName: {{ required "ingress.domain needs ingress.tlsSecret, since requests carry keys" .tlsSecret | quote }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}, port: {name: api}}
    {{- end }}
{{- end }}
{{- end }}
