global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: flotilla
    static_configs:
      - targets: ["10.0.0.1:2381", "10.0.0.2:2381", "10.0.0.3:2381"]
