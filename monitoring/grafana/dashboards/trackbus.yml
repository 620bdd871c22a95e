apiVersion: 1
providers:
  - { name: trackbus, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
