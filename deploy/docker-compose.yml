# Settings, from the environment or a .env file beside this one:
#   REVISE   granite (default) or qwen3.6
#   LISTEN   the address on which the hosts are published (default 127.0.0.1)
#   SECOND_GPU   the GPU of the second replica, in the profile `replicas` (default 1)
#   and those in x-passed-on, which reach the containers only if they are set
name: logitgate

x-image: &image
  image: logitgate:local
  pull_policy: never
  init: true

x-gpu: &gpu
  shm_size: 8gb
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

x-host: &host
  <<: [*image, *gpu]
  restart: unless-stopped
  stop_grace_period: 60s

x-passed-on: &passed-on
  HF_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  HTTP_PROXY:
  HTTPS_PROXY:
  NO_PROXY:
  http_proxy:
  https_proxy:
  no_proxy:
  VLLM_ENABLE_CUDA_COMPATIBILITY:
  VLLM_LOGGING_LEVEL:

x-secrets: &secrets
  <<: *passed-on
  LOGITGATE_CALLERS__PROMETHEUS__KEY_FILE: /keys/server/monitor.key
  LOGITGATE_CALLERS__PROMETHEUS__ROLE: monitor
  LOGITGATE_API_KEYS_FILE: /keys/server/api.keys
  LOGITGATE_AUDIT_KEY_FILE: /keys/server/audit.key
  LOGITGATE_ENCRYPTION_KEY_FILE: /keys/server/encryption.key
  LOGITGATE_SIGNING_KEY_FILE: /keys/server/receipts.pem

x-replica: &replica
  <<: *host
  profiles: [replicas]
  environment:
    <<: *secrets
    LOGITGATE_CONFIG: /etc/logitgate/answer.toml
    LOGITGATE_LEDGER_FILE: /keys/server/ledger.url
  depends_on:
    keys: { condition: service_completed_successfully }
    postgres: { condition: service_healthy }

x-replica-gpu: &replica-gpu { driver: nvidia, capabilities: [gpu] }

services:
  # Builds the image for all, makes the secret files that are missing, and exits.
  keys:
    <<: *image
    build: ..
    entrypoint: [sh, /make-keys.sh, /keys]
    network_mode: none
    volumes:
      - ./make-keys.sh:/make-keys.sh:ro
      - server-keys:/keys/server
      - prometheus-key:/keys/prometheus
      - grafana-key:/keys/grafana
      - postgres-key:/keys/postgres

  answer:
    <<: *host
    environment:
      <<: *secrets
      LOGITGATE_CONFIG: /etc/logitgate/answer.toml
    ports: ["${LISTEN:-127.0.0.1}:8000:8000"]
    volumes:
      - ./hosts:/etc/logitgate:ro
      - server-keys:/keys/server:ro
      - models:/models
      - answer-receipts:/state
    depends_on:
      keys: { condition: service_completed_successfully }

  revise:
    <<: *host
    environment:
      <<: *secrets
      LOGITGATE_CONFIG: /etc/logitgate/revise-${REVISE:-granite}.toml
    ports: ["${LISTEN:-127.0.0.1}:8001:8000"]
    volumes:
      - ./hosts:/etc/logitgate:ro
      - server-keys:/keys/server:ro
      - models:/models
      - editors:/editors
      - revise-receipts:/state
    depends_on:
      keys: { condition: service_completed_successfully }

  replica-1:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ <<: *replica-gpu, device_ids: ["0"] }] } } }
    volumes:
      - ./hosts:/etc/logitgate:ro
      - server-keys:/keys/server:ro
      - models:/models
      - replica-1:/state

  replica-2:
    <<: *replica
    deploy: { resources: { reservations: { devices: [{ <<: *replica-gpu, device_ids: ["${SECOND_GPU:-1}"] }] } } }
    volumes:
      - ./hosts:/etc/logitgate:ro
      - server-keys:/keys/server:ro
      - models:/models
      - replica-2:/state

  postgres:
    image: postgres:17
    profiles: [replicas]
    restart: unless-stopped
    environment:
      POSTGRES_USER: logitgate
      POSTGRES_PASSWORD_FILE: /keys/postgres/password
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=logitgate]
      interval: 5s
    volumes:
      - postgres-key:/keys/postgres:ro
      - postgres:/var/lib/postgresql/data
    depends_on:
      keys: { condition: service_completed_successfully }

  proxy:
    image: haproxy:3.2
    profiles: [replicas]
    restart: unless-stopped
    ports: ["${LISTEN:-127.0.0.1}:8080:8080"]
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on: [replica-1, replica-2]

  # Not run yet. A host reaches it at http://guard:8000, and it is not published.
  guard:
    <<: *gpu
    image: vllm/vllm-openai:v0.32.0
    profiles: [guard]
    init: true
    restart: unless-stopped
    command:
      - Qwen/Qwen3Guard-Gen-0.6B
      - --max-model-len=16384
      - --kv-cache-memory-bytes=2500000000
      - --gpu-memory-utilization=0.05
    environment: *passed-on
    volumes:
      - guard-models:/root/.cache/huggingface

  train:
    <<: [*image, *gpu]
    profiles: [train]
    entrypoint: [logitgate, train, revise, --model, Qwen/Qwen3.6-35B-A3B, --out, /editors/qwen3.6]
    environment: *passed-on
    healthcheck: { disable: true }
    volumes:
      - models:/models
      - editors:/editors
    depends_on:
      keys: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus-key:/keys/prometheus:ro
      - prometheus:/prometheus
    depends_on:
      keys: { condition: service_completed_successfully }

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /keys/grafana/admin.password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/logitgate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-key:/keys/grafana:ro
      - grafana:/var/lib/grafana
    depends_on:
      keys: { condition: service_completed_successfully }

volumes:
  models:
  guard-models:
  editors:
  server-keys:
  prometheus-key:
  grafana-key:
  postgres-key:
  postgres:
  replica-1:
  replica-2:
  answer-receipts:
  revise-receipts:
  prometheus:
  grafana:
