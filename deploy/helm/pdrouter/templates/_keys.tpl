{{/* "true" if the chart makes the workers' key. */}}
{{- define "pdrouter.generatesWorkerKey" -}}
{{- $keys := .Values.keys }}
{{- if and .Values.pools (not $keys.worker) (ne (toString $keys.generateWorker) "false") }}true{{ end }}
{{- end }}

{{/* The Secret entry that holds the workers' key, as JSON: {} if they have none. */}}
{{- define "pdrouter.workerKey" -}}
{{- if include "pdrouter.generatesWorkerKey" . }}
  {{- dict "name" (print .Release.Name "-worker-key") "key" "key" | toJson }}
{{- else }}
  {{- ternary .Values.keys.worker dict (not (empty .Values.pools)) | toJson }}
{{- end }}
{{- end }}

{{/* "true" if clients need a key. */}}
{{- define "pdrouter.checksClients" -}}
{{- if or .Values.keys.client .Values.tenants }}true{{ end }}
{{- end }}

{{/* As JSON: `tenants` for the fleet file, with a variable for each key, and `env`, which has each
variable's Secret entry. */}}
{{- define "pdrouter.tenants" -}}
{{- $tenants := list }}
{{- $env := dict }}
{{- $names := dict }}
{{- if .Values.keys.client }}{{ $_ := set $names "default" "`keys.client` is the tenant of that name" }}{{ end }}
{{- $owners := dict (toJson .Values.keys.client) "`keys.client`" (toJson .Values.keys.admin) "`keys.admin`" }}
{{- range $index, $tenant := .Values.tenants }}
  {{- with get $names $tenant.name }}{{ fail (printf "tenant %s: %s." $tenant.name .) }}{{ end }}
  {{- $_ := set $names $tenant.name "two tenants have that name" }}
  {{- $keys := list }}
  {{- range $number, $secret := $tenant.keys }}
    {{- with get $owners (toJson $secret) }}
      {{- fail (printf "tenant %s: %s has the key %s of the Secret %s too." $tenant.name . $secret.key $secret.name) }}
    {{- end }}
    {{- $_ := set $owners (toJson $secret) (print "tenant " $tenant.name) }}
    {{- $variable := printf "PDROUTER_TENANT_%d_KEY_%d" $index $number }}
    {{- $_ := set $env $variable $secret }}
    {{- $keys = append $keys (printf "${%s}" $variable) }}
  {{- end }}
  {{- $tenants = append $tenants (set (deepCopy $tenant) "keys" $keys) }}
{{- end }}
{{- dict "tenants" $tenants "env" $env | toJson }}
{{- end }}

{{/* Refuses a gateway that checks no client, unless only the cluster reaches it and it lends no
key of the operator's. */}}
{{- define "pdrouter.checkAccess" -}}
{{- $gateway := .Values.gateway }}
{{- if not (or (include "pdrouter.checksClients" .) $gateway.allowAnonymous) }}
  {{- $remedy := "Set `keys.client` or `tenants`, or `gateway.allowAnonymous: true`." }}
  {{- if .Values.keys.worker }}
    {{- fail (print "the gateway would lend `keys.worker` to whoever reaches it. " $remedy) }}
  {{- else if ne $gateway.service.type "ClusterIP" }}
    {{- fail (printf "a %s would open the gateway beyond the cluster, with no key. %s" $gateway.service.type $remedy) }}
  {{- end }}
{{- end }}
{{- if include "pdrouter.workerKey" . | fromJson }}
  {{- range $pool := include "pdrouter.pools" . | fromJson }}
    {{- $given := print (join "\n" $pool.extraArgs | replace "_" "-") "\n" (keys $pool.env | join "\n") }}
    {{- if regexMatch "(?m)^(--api-key($|=)|(VLLM|WORKER|PDROUTER_WORKER)_API_KEY$)" $given }}
      {{- fail (printf "pool %s: a key in `env` or `extraArgs` is not the one that the gateway sends. Put it in a Secret, and name that in `keys.worker`." $pool.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
