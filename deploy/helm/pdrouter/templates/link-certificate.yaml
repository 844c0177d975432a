{{- if not .Values.gateway.linkSecret }}
{{- $name := include "pdrouter.linkSecret" . }}
{{- $data := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- if not $data }}
  {{- /* The authority's key is kept nowhere, so it signs no other certificate. */}}
  {{- $authority := genCAWithKey "pdrouter-authority" 3650 (genPrivateKey "ecdsa") }}
  {{- $own := genSignedCertWithKey "pdrouter" nil nil 3650 $authority (genPrivateKey "ecdsa") }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
# Rendered with no cluster, it is new each time. Running gateways take it up with no restart.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "pdrouter.gatewayLabels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
