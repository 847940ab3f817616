# Build the image from the project's Dockerfile, and push it where the cluster can pull it.
image:
  repository: logitgate
  tag: local
  pullPolicy: IfNotPresent
  pullSecrets: []

# As in `vllm serve MODEL FLAGS`. With no model, the hosts of the policy name their own.
model: Qwen/Qwen3-4B
flags: []

# A TOML config. A change to it reaches running pods, with no restart.
policy: |
  [hosts.answer]
  kind = "answer"
# More files beside it, by name, such as an issuer's public key.
policyFiles: {}

# More than one needs PostgreSQL.
replicas: 1
# For each replica. More than one needs the LeaderWorkerSet controller.
nodes: 1
# For each pod.
gpus: 1
resources: {}
sharedMemory: 8Gi

# A Secret with api.keys, audit.key, monitor.key and receipts.pem. If none is named, the first
# install makes one, whose keys no upgrade or uninstall changes. Name one under Argo CD or Flux.
keysSecret: ""
# Set this if that Secret also has encryption.key, which encrypts retained text and subjects.
keysSecretHasEncryptionKey: false
# A Secret whose `url` is a postgresql:// URL. With none, the log is a file on the state volume.
postgresSecret: ""

# Each pod's own. It holds the mark by which a restored log is noticed, so it outlives the pod.
state:
  size: 10Gi
  storageClass: ""
modelCache:
  size: 100Gi
  storageClass: ""
  # One claim for all pods, in place of one for each.
  existingClaim: ""

port: 8000
serviceType: ClusterIP
startupMinutes: 60
drainSeconds: 30
maxUnavailable: 1
# Lets a router read vLLM's three load gauges with no key.
publicLoad: false
# Lets an issuer in the policy fetch the cluster's keys, to accept service accounts' tokens.
automountServiceAccountToken: false

# Both need the Prometheus operator.
serviceMonitor: false
alertRules: false
monitoringLabels: {}

env: []
volumes: []
volumeMounts: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
