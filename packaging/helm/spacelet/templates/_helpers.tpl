{{- define "spacelet.labels" -}}
app.kubernetes.io/name: spacelet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A seccomp or AppArmor profile, given its name on the node or nothing. */}}
{{- define "spacelet.profile" -}}
{{- if . -}}
{type: Localhost, localhostProfile: {{ quote . }}}
{{- else -}}
{type: Unconfined}
{{- end -}}
{{- end }}
