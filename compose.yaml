# docker compose up                                      on a CPU
# docker compose -f compose.yaml -f compose.gpu.yaml up  on an NVIDIA GPU
# docker compose --profile monitoring up                 with Prometheus and Grafana
# TOKENLOOM_KV_STORE=valkey://valkey:6379 docker compose --profile valkey up
#                                                        with a KV store that outlives the executor
name: tokenloom

x-service: &service
  init: true
  restart: unless-stopped
  # Longer than --drain-seconds, so that open calls finish.
  stop_grace_period: 30s
  environment:
    TOKENLOOM_MODEL: ${TOKENLOOM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    TOKENLOOM_REVISION:
    TOKENLOOM_KV_STORE:
    HF_TOKEN:
  volumes: [cache:/cache]

x-health: &health
  interval: 10s
  timeout: 10s
  # A first start downloads the model and compiles kernels.
  start_period: 30m

services:
  executor:
    <<: *service
    build: {context: ., target: executor}
    command: [executor, --host=0.0.0.0, --port=50052]
    networks: [default, kv]
    healthcheck:
      <<: *health
      test: [CMD, tokenloom, health, "--address=127.0.0.1:50052"]

  frontend:
    <<: *service
    build: {context: ., target: frontend}
    command:
      [frontend, --host=0.0.0.0, --port=50051, --http-port=8000, "--executor=executor:50052", --metrics-port=9464]
    # On loopback, because nothing here asks callers for a token.
    ports: ["127.0.0.1:${PORT:-50051}:50051", "127.0.0.1:${HTTP_PORT:-8000}:8000"]
    depends_on: [executor]
    healthcheck:
      <<: *health
      test: [CMD, tokenloom, health, "--address=127.0.0.1:50051"]

  valkey:
    profiles: [valkey]
    image: valkey/valkey:9
    restart: unless-stopped
    # It evicts at maxmemory, and writes nothing to disk, since KV reveals prompts.
    command:
      [valkey-server, --port, "6379", --maxmemory, "${VALKEY_MEMORY:-2gb}", --maxmemory-policy, allkeys-lru, --save, ""]
    # It has no password, so only the executor may reach it.
    networks: [kv]
    healthcheck:
      interval: 10s
      test: [CMD, valkey-cli, ping]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes: ["./deploy/monitoring/grafana:/etc/grafana/provisioning:ro"]
    depends_on: [prometheus]

networks:
  kv: {internal: true}

volumes:
  cache:
