poolDefaults:
  autoscaling:
    kind: keda
    prometheusUrl: http://prometheus.monitoring:9090
    minReplicas: 2
    maxReplicas: 8
