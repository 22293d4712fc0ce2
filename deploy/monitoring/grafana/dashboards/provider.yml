apiVersion: 1
providers:
  - name: Tokenloom
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
