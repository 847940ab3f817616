apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
data:
  {{- merge (dict "policy.toml" .Values.policy) .Values.policyFiles | toYaml | nindent 2 }}
