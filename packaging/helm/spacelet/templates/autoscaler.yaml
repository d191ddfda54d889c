{{- if include "spacelet.scales" . }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "spacelet.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ .Release.Name }}}
  minReplicas: {{ int .Values.cluster.replicas }}
  maxReplicas: {{ int .Values.cluster.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: spacelet_utilization}
        target: {type: AverageValue, averageValue: {{ mulf .Values.cluster.utilization 1000 | int }}m}
  behavior:
    # Each server that goes must first hand its sandboxes over.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: {{ min .Values.gracePeriod 1800 }}}
{{- end }}
