global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - /etc/prometheus/alerts.yml

scrape_configs:
  - job_name: pdrouter
    static_configs:
      - targets: ["gateway-1:8000", "gateway-2:8000"] # Each replica, never their load balancer.
