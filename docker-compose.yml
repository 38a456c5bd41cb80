# Fanfold on one host:  deploy/make-env && docker compose up --build --scale worker=3
name: fanfold

x-fanfold: &fanfold
  build: .
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *fanfold
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}

x-settings: &settings
  FANFOLD_KAFKA: kafka:19092
  FANFOLD_OWNER: ${FANFOLD_OWNER:?run deploy/make-env}
  FANFOLD_RESPOND_WITHIN: ${FANFOLD_RESPOND_WITHIN:?run deploy/make-env}

x-orchestrator-login: &orchestrator-login
  FANFOLD_DATABASE_URL: postgresql://fanfold_orchestrator:${FANFOLD_ORCHESTRATOR_PASSWORD:?run deploy/make-env}@postgres/fanfold

x-worker-login: &worker-login
  FANFOLD_DATABASE_URL: postgresql://fanfold_worker:${FANFOLD_WORKER_PASSWORD:?run deploy/make-env}@postgres/fanfold

x-checks: &checks
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

x-healthz: &healthz
  <<: *checks
  test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8322/healthz')"]

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_OFFSETS_RETENTION_MINUTES: 525600
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck:
      <<: *checks
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, max_connections=300, -c, shared_buffers=256MB, -c, max_wal_size=2GB, -c, jit=off]
    shm_size: 256mb
    ports: ["127.0.0.1:5432:5432"]
    volumes:
      - postgres:/var/lib/postgresql
      - ./deploy/create-roles.sql:/docker-entrypoint-initdb.d/create-roles.sql:ro
    environment:
      POSTGRES_DB: fanfold
      POSTGRES_USER: fanfold
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env}
      POSTGRES_INITDB_ARGS: --locale=C --encoding=UTF8 --auth-host=scram-sha-256
      FANFOLD_ORCHESTRATOR_PASSWORD: ${FANFOLD_ORCHESTRATOR_PASSWORD:?run deploy/make-env}
      FANFOLD_WORKER_PASSWORD: ${FANFOLD_WORKER_PASSWORD:?run deploy/make-env}
    healthcheck:
      <<: *checks
      # Over TCP, which the image keeps closed until the roles exist.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fanfold]

  migrate:
    <<: *fanfold
    command: [migrate]
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}
    environment:
      <<: *settings
      FANFOLD_DATABASE_URL: postgresql://fanfold:${POSTGRES_PASSWORD:?run deploy/make-env}@postgres/fanfold

  orchestrator:
    <<: *service
    command: [orchestrator]
    environment:
      <<: [*settings, *orchestrator-login]
      FANFOLD_HEALTH_PORT: 8322
    healthcheck: *healthz

  worker:
    <<: *service
    command: [worker, examples/triage.py]
    stop_grace_period: 2m
    volumes:
      - data:/data
      - models:/home/fanfold/.cache
    environment:
      <<: [*settings, *worker-login]
      FANFOLD_HEALTH_PORT: 8322
    healthcheck: *healthz

  console:
    <<: *service
    command: [console, --host, 0.0.0.0, --port, "8321"]
    ports: ["127.0.0.1:8321:8321"]
    environment:
      <<: [*settings, *worker-login]
      FANFOLD_CONSOLE_TOKEN: ${FANFOLD_CONSOLE_TOKEN:?run deploy/make-env}
      FANFOLD_CONSOLE_READ_TOKEN: ${FANFOLD_CONSOLE_READ_TOKEN:-}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8321/healthz')"]

volumes:
  kafka:
  postgres:
  data:
  models:
