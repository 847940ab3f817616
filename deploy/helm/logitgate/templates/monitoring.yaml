{{- if .Values.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
    {{- with .Values.monitoringLabels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # The alert rules know the job as "logitgate".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "logitgate.labels" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: { name: {{ include "logitgate.keys" . }}, key: monitor.key }
{{- end }}
{{- if .Values.alertRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
    {{- with .Values.monitoringLabels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "rules.yml" | nindent 2 }}
{{- end }}
