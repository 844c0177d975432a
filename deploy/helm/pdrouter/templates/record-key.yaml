{{- if and (dig "record" "enabled" false .Values.gateway) (not .Values.keys.record) }}
{{- $entry := include "pdrouter.recordKey" . | fromJson }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $entry.name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $entry.name }}
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
# Rendered with no cluster, the key is new each time. Ids made with another would not match.
immutable: true
data:
  {{ $entry.key }}: {{ dig "data" $entry.key (randAlphaNum 48 | b64enc) $installed }}
{{- end }}

{{- /* The Secret entry that holds the recording's key, as JSON: {} if nothing is recorded. */}}
{{- define "pdrouter.recordKey" }}
{{- $own := dict "name" (print .Release.Name "-record-key") "key" "key" }}
{{- ternary (.Values.keys.record | default $own) dict (dig "record" "enabled" false .Values.gateway) | toJson }}
{{- end }}
