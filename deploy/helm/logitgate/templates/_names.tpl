{{- define "logitgate.name" -}}
{{- $named := contains "logitgate" .Release.Name -}}
{{- ternary .Release.Name (printf "%s-logitgate" .Release.Name) $named | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "logitgate.labels" -}}
app.kubernetes.io/name: logitgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "logitgate.metadata" -}}
name: {{ include "logitgate.name" . }}
labels:
  {{- include "logitgate.labels" . | nindent 2 }}
{{- end -}}

{{- define "logitgate.keys" -}}
{{- .Values.keysSecret | default (include "logitgate.name" .) -}}
{{- end -}}
