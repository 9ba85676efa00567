apiVersion: 1
providers:
  - name: Pairing
    type: file
    options:
      path: /var/lib/grafana/dashboards
