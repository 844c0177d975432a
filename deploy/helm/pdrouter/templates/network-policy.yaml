{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 14 }}
      ports: [{port: link}]
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with concat $policy.clients $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
---
# An engine connects to whatever KV address a request names, so only the gateway may send them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "pdrouter.workerLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pdrouter.workerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "pdrouter.gatewayLabels" . | nindent 14 }}
      ports:
        - port: http
        - port: {{ include "pdrouter.bootstrapPort" . }}
        {{- $ranks := 0 }}
        {{- range include "pdrouter.pools" . | fromJson }}
        {{- if .kvEvents.enabled }}{{ $ranks = max $ranks .dataParallel }}{{ end }}
        {{- end }}
        {{- range $port := ternary (list "pdrouter.eventsPort" "pdrouter.replayPort") list (gt $ranks 0) }}
        - port: {{ include $port $ }}
          {{- if gt $ranks 1 }}
          endPort: {{ add (include $port $) $ranks -1 }}
          {{- end }}
        {{- end }}
    # Transports choose their own ports.
    - from:
        - podSelector:
            matchLabels: {{- include "pdrouter.workerLabels" . | nindent 14 }}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
