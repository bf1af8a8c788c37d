# Simulated payments through Kafka and the detector: docker compose up --build --attach alerts
name: streamiforest

x-client: &client
  build: .
  environment:
    KAFKA_BOOTSTRAP_SERVERS: kafka:19092

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - "127.0.0.1:9092:9092"
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server kafka:19092
      interval: 5s
      timeout: 20s
      retries: 20

  topic:
    <<: *client
    entrypoint: python /examples/kafka_payments.py send --count 0
    depends_on:
      kafka: { condition: service_healthy }

  payments:
    <<: *client
    entrypoint: python /examples/kafka_payments.py send
    depends_on:
      topic: { condition: service_completed_successfully }

  detector:
    <<: *client
    command: >-
      kafka --input payments --group payments.demo --anomalies payments.anomalies
      --entity card --alert-rate 0.003 --metrics-port 9464 --metrics-host 0.0.0.0
    ports:
      - "127.0.0.1:9464:9464"
    healthcheck:
      test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/health')"
      interval: 5s
      start_period: 60s
    depends_on:
      topic: { condition: service_completed_successfully }

  alerts:
    <<: *client
    entrypoint: python /examples/kafka_payments.py watch
    depends_on:
      detector: { condition: service_healthy }

  # STREAMIFOREST_TOKEN=choose-a-token docker compose up --build dashboard
  dashboard:
    build: .
    profiles: [dashboard]
    command: serve --demo --host 0.0.0.0
    environment:
      STREAMIFOREST_TOKEN: # passed through; it is the browser's password
    ports:
      - "127.0.0.1:8080:8080"
