# For deploy/compose. Elsewhere, list each proxy's admin address as a target:
# scraping through a load balancer would mix their counters.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: cacheproxy
    static_configs:
      - targets: [proxy:9150]
