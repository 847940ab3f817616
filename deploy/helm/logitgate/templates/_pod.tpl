{{/* Takes the chart's context, and a role: "server", or "worker" for a further node. */}}
{{- define "logitgate.pod" -}}
{{- $chart := .chart -}}
{{- $values := $chart.Values -}}
{{- $serves := eq .role "server" -}}
metadata:
  labels:
    {{- include "logitgate.labels" $chart | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
  annotations: {{ toJson $values.podAnnotations }}
spec:
  automountServiceAccountToken: {{ and $serves (default false $values.automountServiceAccountToken) }}
  enableServiceLinks: false
  # The pause before the stop, the drain, and the last receipts.
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 35 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $values.nodeSelector }}
  tolerations: {{ toJson $values.tolerations }}
  affinity: {{ toJson $values.affinity }}
  containers:
    - name: logitgate
      image: "{{ $values.image.repository }}:{{ $values.image.tag }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [logitgate, serve]
      args:
        {{- with $values.model }}
        - {{ quote . }}
        {{- end }}
        {{- range $values.flags }}
        - {{ kindIs "string" . | ternary . (toJson .) | quote }}
        {{- end }}
        {{- if gt (int $values.nodes) 1 }}
        - --nnodes={{ $values.nodes }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        {{- end }}
        {{- if not $serves }}
        - --headless
        {{- end }}
        - --config=/etc/logitgate/policy.toml
      env:
        - { name: HF_HOME, value: /models/huggingface }
        - { name: LOGITGATE_CACHE_DIR, value: /models/logitgate }
        - { name: LOGITGATE_STATE_DIR, value: /state }
        - { name: LOGITGATE_BIND, value: 0.0.0.0 }
        - { name: LOGITGATE_PORT, value: "{{ $values.port }}" }
        - { name: LOGITGATE_DRAIN_TIMEOUT, value: "{{ $values.drainSeconds }}" }
        - { name: LOGITGATE_PUBLIC_LOAD, value: "{{ $values.publicLoad }}" }
        {{- if $serves }}
        - { name: LOGITGATE_API_KEYS_FILE, value: /keys/api.keys }
        - { name: LOGITGATE_AUDIT_KEY_FILE, value: /keys/audit.key }
        - { name: LOGITGATE_SIGNING_KEY_FILE, value: /keys/receipts.pem }
        {{- if or (not $values.keysSecret) $values.keysSecretHasEncryptionKey }}
        - { name: LOGITGATE_ENCRYPTION_KEY_FILE, value: /keys/encryption.key }
        {{- end }}
        - { name: LOGITGATE_CALLERS__PROMETHEUS__KEY_FILE, value: /keys/monitor.key }
        - { name: LOGITGATE_CALLERS__PROMETHEUS__ROLE, value: monitor }
        {{- if $values.postgresSecret }}
        - { name: LOGITGATE_LEDGER_FILE, value: /postgres/url }
        {{- end }}
        {{- end }}
        {{- if gt (int $values.nodes) 1 }}
        - name: VLLM_HOST_IP
          valueFrom: { fieldRef: { fieldPath: status.podIP } }
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" $values.gpus)) dict (gt (int $values.gpus) 0) }}
      resources: {{ toJson (merge (deepCopy $values.resources) $gpus) }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      {{- if $serves }}
      ports:
        - { name: http, containerPort: {{ $values.port }} }
      startupProbe:
        httpGet: { path: /ready, port: http }
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: {{ mul $values.startupMinutes 6 }}
      readinessProbe:
        httpGet: { path: /ready, port: http }
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      # Not /ready, since a restart does not fix a database that is down.
      livenessProbe:
        httpGet: { path: /alive, port: http }
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      # The Service goes on sending requests for a moment after the pod is told to stop.
      lifecycle:
        preStop: { exec: { command: [sleep, "5"] } }
      {{- end }}
      volumeMounts:
        # A whole directory, since a file mounted by subPath is never updated.
        - { name: policy, mountPath: /etc/logitgate, readOnly: true }
        - { name: state, mountPath: /state }
        - { name: models, mountPath: /models }
        - { name: shared-memory, mountPath: /dev/shm }
        {{- if $serves }}
        - { name: keys, mountPath: /keys, readOnly: true }
        {{- if $values.postgresSecret }}
        - { name: postgres, mountPath: /postgres, readOnly: true }
        {{- end }}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - { name: policy, configMap: { name: {{ include "logitgate.name" $chart }} } }
    - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: {{ $values.sharedMemory }} } }
    {{- if $serves }}
    - { name: keys, secret: { secretName: {{ include "logitgate.keys" $chart }}, defaultMode: 288 } }
    {{- with $values.postgresSecret }}
    - { name: postgres, secret: { secretName: {{ . }}, defaultMode: 288 } }
    {{- end }}
    {{- end }}
    {{- with $values.modelCache.existingClaim }}
    - { name: models, persistentVolumeClaim: { claimName: {{ . }} } }
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{- define "logitgate.claims" -}}
{{- $claims := dict "state" .Values.state -}}
{{- if not .Values.modelCache.existingClaim }}{{ $_ := set $claims "models" .Values.modelCache }}{{ end -}}
{{- range $name, $claim := $claims }}
- metadata: { name: {{ $name }} }
  spec:
    accessModes: [ReadWriteOnce]
    resources: { requests: { storage: {{ $claim.size }} } }
    {{- with $claim.storageClass }}
    storageClassName: {{ . }}
    {{- end }}
{{- end }}
{{- end -}}
