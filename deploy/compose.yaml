# A gateway, two emulated workers, Prometheus and Grafana, published on this machine's loopback:
#   docker compose -f deploy/compose.yaml up --build
name: pdrouter

x-pdrouter: &pdrouter
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment: [PDROUTER_WORKER_API_KEY] # Each key is passed on only if it is set.
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  gateway:
    <<: *pdrouter
    command: serve --config /etc/pdrouter/fleet.yaml --host 0.0.0.0 --log-format json --access-log
    environment: [PDROUTER_API_KEY, PDROUTER_ADMIN_KEY, PDROUTER_WORKER_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./compose-fleet.yaml:/etc/pdrouter/fleet.yaml:ro"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 10s
    stop_grace_period: 310s # Past the gateway's drain delay and drain time.
    depends_on: [prefill, decode] # So it stops first.

  prefill:
    <<: *pdrouter
    command: worker --role prefill --emulate h200 --host 0.0.0.0 --port 8000 --advertise-host prefill

  decode:
    <<: *pdrouter
    command: worker --role decode --emulate mi350x --host 0.0.0.0 --port 8000 --advertise-host decode

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/pdrouter.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/pdrouter.json:/var/lib/grafana/dashboards/pdrouter.json:ro
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  prometheus:
