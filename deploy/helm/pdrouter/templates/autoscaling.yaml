{{- range $pool := include "pdrouter.pools" . | fromJson }}
{{- $scaling := $pool.autoscaling }}
{{- $name := printf "%s-%s" $.Release.Name $pool.name }}
{{- if eq $scaling.kind "keda" }}
{{- /* Every gateway reports the whole pool's load, so their series must not be added up. */}}
{{- $series := printf "{namespace=%q,pod=~\"%s-gateway-.*\",pool=%q}" $.Release.Namespace $.Release.Name $pool.name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "pdrouter.workerLabels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        query: {{ printf "max(pdrouter_pool_requests%s)" $series | quote }}
        threshold: {{ $scaling.requestsPerWorker | quote }}
        ignoreNullValues: "false" # A lost scrape is no reason to scale down.
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        query: {{ printf "max(pdrouter_pool_kv_usage%s)" $series | quote }}
        threshold: {{ $scaling.kvUsage | quote }}
        ignoreNullValues: "false"
{{- else if eq $scaling.kind "hpa" }}
{{- /* Two releases in a namespace have pools of one name. */}}
{{- $labels := dict "app_kubernetes_io_instance" $.Release.Name "pool" $pool.name }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "pdrouter.workerLabels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: pdrouter_pool_requests
          selector: {matchLabels: {{ toJson $labels }}}
        target: {type: AverageValue, averageValue: {{ $scaling.requestsPerWorker | quote }}}
    - type: External
      external:
        metric:
          name: pdrouter_pool_kv_usage
          selector: {matchLabels: {{ toJson $labels }}}
        target: {type: Value, value: {{ $scaling.kvUsage | quote }}}
{{- end }}
{{- end }}
