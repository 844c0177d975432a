{{- if include "pdrouter.generatesWorkerKey" . }}
{{- $entry := include "pdrouter.workerKey" . | fromJson }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $entry.name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $entry.name }}
  labels: {{- include "pdrouter.workerLabels" . | nindent 4 }}
# Rendered with no cluster, the key is new each time. It must not replace the running pods'.
immutable: true
data:
  {{ $entry.key }}: {{ dig "data" $entry.key (randAlphaNum 48 | b64enc) $installed }}
{{- end }}
{{- $hasVllm := false }}
{{- range include "pdrouter.pools" . | fromJson }}{{ $hasVllm = or $hasVllm (eq .engine "vllm") }}{{ end }}
{{- if and $hasVllm (include "pdrouter.workerKey" . | fromJson) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "pdrouter.workerLabels" . | nindent 4 }}
data: {{- (.Files.Glob "files/*.py").AsConfig | nindent 2 }}
{{- end }}
