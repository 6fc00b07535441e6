global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: poolserve
    # The service name resolves to one address per replica.
    dns_sd_configs:
      - {names: [poolserve], type: A, port: 9464, refresh_interval: 5s}
