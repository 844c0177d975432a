{{- define "pdrouter.port" -}}8000{{- end }}

{{/* Where the gateway's replicas meet, and the Secret and folder of their certificate. */}}
{{- define "pdrouter.linkPort" -}}8700{{- end }}
{{- define "pdrouter.linkSecret" -}}{{ .Values.gateway.linkSecret | default (print .Release.Name "-link") }}{{- end }}
{{- define "pdrouter.linkFolder" -}}/etc/pdrouter-link{{- end }}

{{/* Where SGLang's and Mooncake's prefill servers meet their peers. Both default to it. */}}
{{- define "pdrouter.bootstrapPort" -}}8998{{- end }}

{{- define "pdrouter.eventsPort" -}}5557{{- end }}
{{- define "pdrouter.replayPort" -}}5657{{- end }}

{{/* The part of --kv-events-config that vLLM and SGLang share. */}}
{{- define "pdrouter.eventsConfig" -}}
publisher: zmq
endpoint: tcp://*:{{ include "pdrouter.eventsPort" . }}
replay_endpoint: tcp://*:{{ include "pdrouter.replayPort" . }}
{{- end }}

{{- define "pdrouter.labels" -}}
app.kubernetes.io/name: pdrouter
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pdrouter.gatewayLabels" -}}
{{ include "pdrouter.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "pdrouter.workerLabels" -}}
{{ include "pdrouter.labels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "pdrouter.gatewayImage" -}}
{{ .Values.gateway.image.repository }}:{{ .Values.gateway.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "pdrouter.podSecurity" -}}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- if not (or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
runAsUser: 65532
runAsGroup: 65532
fsGroup: 65532
fsGroupChangePolicy: OnRootMismatch
{{- end }}
{{- end }}

{{/* Environment entries, from a map of variable names to Secret references. */}}
{{- define "pdrouter.secretEnv" -}}
{{- range $name, $reference := . }}
{{- if $reference }}
- name: {{ $name }}
  valueFrom: {secretKeyRef: {{ toJson $reference }}}
{{- end }}
{{- end }}
{{- end }}

{{/* The value that a list of arguments gives a flag, "true" if it takes none, or nothing. It takes
the list, and a regular expression for the flag's names. */}}
{{- define "pdrouter.flag" -}}
{{- $values := list }}
{{- $wantsValue := false }}
{{- range $word := first . }}
  {{- $parts := splitn "=" 2 $word }}
  {{- if regexMatch (printf "^(%s)(\\.|$)" (last $)) (replace "_" "-" $parts._0) }}
    {{- $values = append $values ($parts._1 | default "true") }}
    {{- $wantsValue = not $parts._1 }}
  {{- else }}
    {{- if and $wantsValue (not (hasPrefix "-" $word)) }}{{ $values = append (initial $values) $word }}{{ end }}
    {{- $wantsValue = false }}
  {{- end }}
{{- end }}
{{- join " " $values }}
{{- end }}

{{/* Every pool by name, as JSON, with the defaults and what follows from them filled in. */}}
{{- define "pdrouter.pools" -}}
{{- $pools := dict }}
{{- $splitModels := list }}
{{- range $name, $own := .Values.pools }}
  {{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy $own) }}
  {{- /* `helm upgrade --reuse-values` brings the defaults of the release before, which lack these. */}}
  {{- $pool = mergeOverwrite (dict "dataParallel" 1 "parsers" (dict "tools" "auto" "reasoning" "auto")) $pool }}
  {{- $_ := set $pool "name" $name }}
  {{- $_ := set $pool "release" (regexFind "^[0-9]+\\.[0-9]+(\\.[0-9]+)?" $pool.version | default "0.0") }}
  {{- $_ := set $pool "converts" (or (eq $pool.engine "builtin") (eq $pool.kv.connector "kvtransfer")) }}
  {{- $_ := set $pool "servedModelName" ($pool.servedModelName | default $pool.model) }}
  {{- if and (eq $pool.kv.dtype "fp8") (ne $pool.accelerator "amd") }}
    {{- $_ := set $pool.kv "fp8Encoding" "fn" }}
  {{- end }}
  {{- /* UCCL drops the message that renews leases once a few requests wait, so the first lease
  must outlast the longest wait that the gateway allows a stream. */}}
  {{- $_ := set $pool "overUccl" (eq (print $pool.engine $pool.kv.connector $pool.kv.nixlBackend) "vllmnixlUCCL") }}
  {{- $longestWait := dig "limits" "first_token_seconds" 300 $.Values.gateway.settings }}
  {{- $lease := ternary (add (ceil $longestWait | int) 60) 0 $pool.overUccl }}
  {{- $_ := set $pool.kv "leaseSeconds" ($pool.kv.leaseSeconds | default $lease) }}
  {{- if or (ne $pool.role "both") (has $.Values.gateway.settings.placement (list "auto" "split")) }}
    {{- $splitModels = append $splitModels $pool.servedModelName }}
  {{- end }}
  {{- $_ := set $pools $name $pool }}
{{- end }}
{{- range $pool := $pools }}
  {{- /* The gateway may give a leg to a vLLM server of any role, but not to a plain SGLang one. */}}
  {{- $mayTakeLegs := or (ne $pool.role "both") (ne $pool.engine "sglang") }}
  {{- $_ := set $pool "handsOff" (and $mayTakeLegs (has $pool.servedModelName $splitModels)) }}
{{- end }}
{{- toJson $pools }}
{{- end }}
