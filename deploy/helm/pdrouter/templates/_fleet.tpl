{{/* The gateway's fleet file. */}}
{{- define "pdrouter.fleet" -}}
{{- $pools := list }}
{{- $placement := ternary "whole" "auto" (not (empty .Values.pools)) }}
{{- range $pool := include "pdrouter.pools" . | fromJson }}
  {{- $entry := dict "name" $pool.name "role" $pool.role }}
  {{- if ne $pool.engine "builtin" }}
    {{- $_ := set $entry "engine" $pool.engine }}
    {{- /* kvtransfer speaks NIXL's contract. */}}
    {{- $_ := set $entry "connector" (replace "kvtransfer" "nixl" $pool.kv.connector) }}
    {{- /* An engine does not report which of the two FP8 encodings it holds. */}}
    {{- if and $pool.handsOff (not $pool.converts) (eq $pool.kv.dtype "fp8") }}
      {{- $_ := set $entry "kv" (dict "dtype" (print "fp8_e4m3" $pool.kv.fp8Encoding)) }}
    {{- end }}
  {{- end }}
  {{- with $pool.kv.leaseSeconds }}{{ $_ := set $entry "lease_seconds" . }}{{ end }}
  {{- /* With data-parallel attention, SGLang's ranks share the GPUs of its --tp-size. */}}
  {{- $gpus := divf $pool.tensorParallel (ternary $pool.dataParallel 1 (has "--enable-dp-attention" $pool.extraArgs)) }}
  {{- if ne $gpus 1.0 }}{{ $_ := set $entry "gpus" $gpus }}{{ end }}
  {{- with $pool.maxInflight }}{{ $_ := set $entry "max_inflight" . }}{{ end }}
  {{- if gt (int $pool.dataParallel) 1 }}{{ $_ := set $entry "data_parallel_size" $pool.dataParallel }}{{ end }}
  {{- if $pool.kvEvents.enabled }}
    {{- if and (eq $.Values.listenAddress "::") (ne $pool.engine "builtin") }}
      {{- fail (printf "pool %s: %s publishes KV events on IPv4 only. Turn `kvEvents.enabled` off." $pool.name $pool.engine) }}
    {{- end }}
    {{- $ports := dict "port" (include "pdrouter.eventsPort" . | int) "replay_port" (include "pdrouter.replayPort" . | int) }}
    {{- $_ := set $entry "kv_events" (merge $ports $pool.kvEvents.settings) }}
  {{- end }}
  {{- if $pool.handsOff }}{{ $placement = "auto" }}{{ end }}
  {{- $pools = append $pools $entry }}
{{- end }}
{{- $gateway := .Values.gateway }}
{{- $release := print "app.kubernetes.io/name=pdrouter,app.kubernetes.io/instance=" .Release.Name }}
{{- $defaults := dict "placement" $placement "kubernetes" (dict "selector" (print $release ",pdrouter/pool") "namespace" .Release.Namespace) }}
{{- $limits := dict "drain_delay_seconds" $gateway.drainDelaySeconds "drain_seconds" $gateway.drainSeconds }}
{{- $folder := include "pdrouter.linkFolder" . }}
{{- $tls := dict "cert_file" (print $folder "/tls.crt") "key_file" (print $folder "/tls.key") "ca_file" (print $folder "/ca.crt") }}
{{- $replicas := dict "selector" (print $release ",app.kubernetes.io/component=gateway") "port" (include "pdrouter.linkPort" . | int) "tls" $tls }}
{{- $fixed := dict "version" 1 "replicas" $replicas "pools" $pools "limits" $limits }}
{{- with (include "pdrouter.tenants" . | fromJson).tenants }}{{ $_ := set $fixed "tenants" . }}{{ end }}
{{- /* pdrouter.checkAccess has judged this. */}}
{{- if and (not (include "pdrouter.checksClients" .)) (include "pdrouter.workerKey" . | fromJson) }}
  {{- $_ := set $fixed "allow_anonymous" true }}
{{- end }}
{{- mergeOverwrite $defaults (deepCopy $gateway.settings) $fixed | toYaml }}
{{- end }}

{{/* The environment entries that turn the gateway's tracing on. */}}
{{- define "pdrouter.tracingEnv" -}}
{{- if .endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote .endpoint }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .protocol | default "http/protobuf" }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ dig "sampleRatio" 1 . | quote }}}
{{- include "pdrouter.secretEnv" (dict "OTEL_EXPORTER_OTLP_HEADERS" .headers) }}
{{- end }}
{{- end }}
