apiVersion: 1
providers:
  - name: logitgate
    type: file
    options:
      path: /etc/grafana/dashboards
