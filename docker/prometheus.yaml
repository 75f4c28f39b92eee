scrape_configs:
  - job_name: stagewise
    scrape_interval: 5s
    static_configs:
      - targets: ["stagewise:8080"]
