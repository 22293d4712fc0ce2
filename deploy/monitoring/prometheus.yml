# A frontend also reports its executors, so they need no job of their own.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: tokenloom
    static_configs:
      - targets: ["frontend:9464"]
