scrape_configs:
  - job_name: edge-adapt
    scrape_interval: 15s
    authorization:
      credentials_file: edge-adapt.token
    static_configs:
      - targets: ["gate.example:8080"]
