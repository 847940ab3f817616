{{- if not .Values.keysSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "logitgate.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
  # The log outlives the release, and only this signing key verifies it.
  annotations: { helm.sh/resource-policy: keep }
data:
  {{- if $existing }}
  {{- toYaml $existing.data | nindent 2 }}
  {{- else }}
  api.keys: {{ randAlphaNum 43 | b64enc }}
  audit.key: {{ randAlphaNum 43 | b64enc }}
  monitor.key: {{ randAlphaNum 43 | b64enc }}
  receipts.pem: {{ genPrivateKey "ed25519" | b64enc }}
  {{- end }}
  {{- if not (dig "data" "encryption.key" "" $existing) }}
  encryption.key: {{ randAlphaNum 43 | b64enc }}
  {{- end }}
{{- end }}
