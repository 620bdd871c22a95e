global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: trackbus
    dns_sd_configs: # finds every replica of a scaled service
      - names: [producer, detect, detect-gpu, l2, identity, analytics, history, page]
        type: A
        port: 9100
        refresh_interval: 10s
