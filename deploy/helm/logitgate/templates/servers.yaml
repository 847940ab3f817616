{{- if and (gt (int .Values.replicas) 1) (not .Values.postgresSecret) }}
{{- fail "Replicas must share one audit log, or a grant could be spent once on each. Set postgresSecret." }}
{{- end }}
{{- if and (not .Values.model) (or .Values.flags (gt (int .Values.nodes) 1)) }}
{{- fail "flags and nodes need a model." }}
{{- end }}
{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "logitgate.name" . }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "logitgate.labels" . | nindent 6 }}
  template:
    {{- include "logitgate.pod" (dict "chart" . "role" "server") | nindent 4 }}
  volumeClaimTemplates:
    {{- include "logitgate.claims" . | indent 4 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Its controller makes a Service of the same name.
  name: {{ include "logitgate.name" . }}-nodes
  labels:
    {{- include "logitgate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  leaderWorkerTemplate:
    size: {{ .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "logitgate.pod" (dict "chart" . "role" "server") | nindent 6 }}
    workerTemplate:
      {{- include "logitgate.pod" (dict "chart" . "role" "worker") | nindent 6 }}
    volumeClaimTemplates:
      {{- include "logitgate.claims" . | indent 6 }}
---
# vLLM's traffic between nodes has no protection of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "logitgate.labels" . | nindent 6 }}
  ingress:
    - ports: [{ port: {{ .Values.port }} }]
    - from:
        - podSelector:
            matchLabels:
              {{- include "logitgate.labels" . | nindent 14 }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "logitgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "logitgate.labels" . | nindent 6 }}
