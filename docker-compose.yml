# Simulated cameras through the whole pipeline. See docs/kafka.md.
x-environment: &environment
  TRACKBUS_BOOTSTRAP: kafka:19092
  TRACKBUS_DETECTOR: recorded
  TRACKBUS_SEGMENTER: grabcut
  TRACKBUS_METRICS_HOST: 0.0.0.0
  TRACKBUS_METRICS_PORT: "9100"

x-trackbus: &trackbus
  build: .
  environment: *environment
  depends_on:
    kafka: { condition: service_healthy }
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/readyz' % os.environ['TRACKBUS_METRICS_PORT'])
    interval: 10s
    start_period: 3m

services:
  kafka:
    image: apache/kafka:4.1.2
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_RETENTION_CHECK_INTERVAL_MS: 30000
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:19092", --list]
      interval: 15s
      start_period: 1m

  producer:
    <<: *trackbus
    command: [produce, --config, examples/simulated_site.toml]
    volumes: ["./examples:/home/trackbus/examples:ro"]

  detect: { <<: *trackbus, command: [worker, detect, l1] } # together, they decode video once
  l2: { <<: *trackbus, command: [worker, l2] }
  identity: { <<: *trackbus, command: [worker, identity] }
  analytics: { <<: *trackbus, command: [worker, analytics] }

  history: # docker compose exec history trackbus query people
    <<: *trackbus
    command: [history]
    volumes: ["history:/home/trackbus/out"]

  detect-gpu:
    <<: *trackbus
    profiles: [gpu]
    build: { context: ., args: { EXTRAS: "[models]" } }
    command: [worker, detect, l1]
    environment: { <<: *environment, TRACKBUS_DETECTOR: facebook/detr-resnet-50 }
    volumes: ["models:/home/trackbus/.cache"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  page:
    <<: *trackbus
    profiles: [page]
    command: [serve, --host, 0.0.0.0]
    volumes: ["history:/home/trackbus/out"]
    environment: { <<: *environment, TRACKBUS_TOKEN: "${TRACKBUS_TOKEN:-}" }
    ports: ["127.0.0.1:8700:8700"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
    restart: unless-stopped
    healthcheck:
      test: [CMD, promtool, check, ready]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./monitoring/grafana:/etc/grafana/provisioning:ro"]
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/trackbus.json
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  kafka:
  models:
  history:
