apiVersion: v1
kind: Service
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.serviceType }}
  selector:
    {{- include "logitgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - { name: http, port: {{ .Values.port }}, targetPort: http }
