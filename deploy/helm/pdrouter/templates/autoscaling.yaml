{{- range $pool := include "pdrouter.pools" . | fromJson }}
{{- $scaling := $pool.autoscaling }}
{{- $name := printf "%s-%s" $.Release.Name $pool.name }}
{{- /* Each data-parallel rank of a pod is a worker. */}}
{{- $signals := list (dict "gauge" "workers_wanted" "type" "AverageValue" "target" $pool.dataParallel) }}
{{- with $scaling.requestsPerWorker }}
  {{- $signals = append $signals (dict "gauge" "requests" "type" "AverageValue" "target" .) }}
{{- end }}
{{- with $scaling.kvUsage }}
  {{- $signals = append $signals (dict "gauge" "kv_usage" "type" "Value" "target" .) }}
{{- end }}
{{- if eq $scaling.kind "keda" }}
{{- /* A gauge is of the whole pool, so the gateways' series must not be added up. */}}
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
    {{- range $signals }}
    - type: prometheus
      metricType: {{ .type }}
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        query: {{ printf "max(pdrouter_pool_%s%s)" .gauge $series | quote }}
        threshold: {{ .target | quote }}
        ignoreNullValues: "false" # A lost scrape is no reason to scale down.
    {{- end }}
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
    {{- range $signals }}
    - type: External
      external:
        metric:
          name: pdrouter_pool_{{ .gauge }}
          selector: {matchLabels: {{ toJson $labels }}}
        target: {type: {{ .type }}, {{ ternary "value" "averageValue" (eq .type "Value") }}: {{ .target | quote }}}
    {{- end }}
{{- end }}
{{- end }}
