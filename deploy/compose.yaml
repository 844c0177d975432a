# Two gateways behind nginx, two emulated workers, Prometheus and Grafana, published on loopback:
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

x-gateway: &gateway
  <<: *pdrouter
  command: serve --config /etc/pdrouter/fleet.yaml --host 0.0.0.0 --log-format json --access-log
  environment: [PDROUTER_API_KEY, PDROUTER_ADMIN_KEY, PDROUTER_WORKER_API_KEY]
  volumes:
    - ./compose-fleet.yaml:/etc/pdrouter/fleet.yaml:ro
    - link:/link:ro
    - drains:/var/lib/pdrouter
  tmpfs: [/tmp] # For --processes.
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
    interval: 10s
  stop_grace_period: 310s # Past the gateway's drain delay and drain time.
  depends_on: # So it stops before the workers.
    certificate: {condition: service_completed_successfully}
    prefill: {condition: service_started}
    decode: {condition: service_started}

services:
  # A gateway's file of drains is named for its machine.
  gateway-1: {<<: *gateway, hostname: gateway-1}
  gateway-2: {<<: *gateway, hostname: gateway-2}

  # The load balancer. It looks the gateways' addresses up only when it starts.
  gateway:
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    restart: unless-stopped
    stop_grace_period: 310s
    depends_on:
      gateway-1: {condition: service_started, restart: true}
      gateway-2: {condition: service_started, restart: true}

  # Makes the certificate of the link between the gateways, once. Only their group reads its key.
  certificate:
    <<: *pdrouter
    user: "0:65532"
    restart: "no"
    network_mode: none
    volumes: ["link:/link"]
    working_dir: /link
    entrypoint: [sh, -ec]
    command:
      - >-
        test -s link.crt ||
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650
        -subj /CN=pdrouter -addext basicConstraints=critical,CA:FALSE
        -keyout link.key -out link.crt;
        chmod 640 link.key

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
  drains:
  link:
  prometheus:
