# A pair on the CPU, with Prometheus and Grafana:
#   PAIRING_TOKEN=$(openssl rand -hex 16) docker compose -f deploy/compose.yaml up --build
# The live page is on port 9411, Prometheus on 9090 and Grafana on 3000, all on loopback.
# The page asks for a password, which is that token.
name: pairing

x-pairing: &pairing
  build:
    context: ..
    args:
      DEVICE: cpu
  environment:
    PAIRING_TOKEN: ${PAIRING_TOKEN:?set PAIRING_TOKEN to a random string}
  init: true

services:
  coordinator:
    <<: *pairing
    command: [coordinator, "--listen=0.0.0.0:7411", "--http=0.0.0.0:9411", --duration=10m, --linger=1h]
    ports: ["127.0.0.1:9411:9411"]
    volumes: ["runs:/runs"]
  reference:
    <<: *pairing
    command: [worker, --role=reference, --host=reference, "--coordinator=coordinator:7411"]
  suspect:
    <<: *pairing
    command: [worker, --role=suspect, --host=suspect, "--coordinator=coordinator:7411"]
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro

volumes:
  runs:
