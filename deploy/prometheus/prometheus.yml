# Start each coordinator with `--http HOST:9411 --linger 1m`, and list it here.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: pairing
    # For a coordinator with --http-token:
    # authorization:
    #   credentials_file: /etc/prometheus/pairing-token
    static_configs:
      - targets: ["coordinator:9411"]
