global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: logitgate
    authorization:
      credentials_file: /keys/prometheus/scrape.key
    static_configs:
      - targets: ["answer:8000", "revise:8000"]
    # The replicas are scraped while their profile runs.
    dns_sd_configs:
      - { names: [replica-1, replica-2], type: A, port: 8000 }
