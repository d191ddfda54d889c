{{- define "spacelet.labels" -}}
app.kubernetes.io/name: spacelet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Not empty if an autoscaler decides how many servers there are. */}}
{{- define "spacelet.scales" -}}
{{- with .Values.cluster }}{{ if and .enabled (gt (int .maxReplicas) (int .replicas)) }}true{{ end }}{{ end -}}
{{- end }}

{{/* A seccomp or AppArmor profile, given its name on the node or nothing. */}}
{{- define "spacelet.profile" -}}
{{- if . -}}
{type: Localhost, localhostProfile: {{ quote . }}}
{{- else -}}
{type: Unconfined}
{{- end -}}
{{- end }}
