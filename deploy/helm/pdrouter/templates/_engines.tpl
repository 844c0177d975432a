{{/* Each engine's image, command, arguments and environment. They take a pool and the root. */}}

{{/* The flags for tool calls and reasoning, as YAML. It takes a pool, and what `auto` stands for. */}}
{{- define "pdrouter.parserFlags" -}}
{{- $pool := first . }}
{{- range $kind, $flag := dict "tools" "--tool-call-parser" "reasoning" "--reasoning-parser" }}
  {{- $name := get $pool.parsers $kind }}
  {{- if eq $name "auto" }}{{ $name = get (last $) $kind | default "none" }}{{ end }}
  {{- if not (or (eq $name "none") (include "pdrouter.flag" (list $pool.extraArgs $flag))) }}
- {{ $flag }}={{ $name }}
    {{- if and (eq $kind "tools") (eq $pool.engine "vllm") }}
- --enable-auto-tool-choice
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "pdrouter.engine.vllm" -}}
{{- $pool := .pool }}
{{- $suffix := get (dict "amd" "-rocm" "cpu" "-cpu") $pool.accelerator }}
{{- $family := dict }}
{{- $families := .root.Files.Get "files/vllm_parsers.yaml" | fromYamlArray }}
{{- range $name := list $pool.model $pool.servedModelName }}
  {{- range $families }}
    {{- if and (not $family) (regexMatch .name (lower $name)) }}{{ $family = . }}{{ end }}
  {{- end }}
{{- end }}
repository: vllm/vllm-openai{{ $suffix }}
tag: v{{ $pool.version }}
command: [vllm, serve]
healthPath: /health
readyPath: /health
args:
  - {{ $pool.model | quote }}
  - --tensor-parallel-size={{ $pool.tensorParallel }}
  - --kv-cache-dtype={{ $pool.kv.dtype }}
  - --block-size={{ $pool.kv.blockSize }}
  - --enable-prompt-tokens-details
  - --shutdown-timeout=20
  {{- include "pdrouter.parserFlags" (list $pool $family) | nindent 2 }}
  {{- if and (not $pool.handsOff) (semverCompare ">=0.36" $pool.release) }}
  - --enable-prompt-token-ids # To continue a broken stream. A handoff's connector implies it.
  {{- end }}
  {{- if gt (int $pool.dataParallel) 1 }}
  - --data-parallel-size={{ $pool.dataParallel }}
  {{- end }}
  {{- with $pool.attentionBackend }}
  - --attention-backend={{ . }}
  {{- end }}
  {{- if or $pool.handsOff $pool.kv.otherConnectors }}
  - --kv-transfer-config
  - {{ include "pdrouter.vllmTransfer" $pool | fromYaml | toJson | quote }}
  {{- end }}
  {{- if $pool.kvEvents.enabled }}
  - --kv-events-config
  - {{ set (include "pdrouter.eventsConfig" . | fromYaml) "enable_kv_cache_events" true | toJson | quote }}
  {{- end }}
env:
  VLLM_HOST_IP: $(POD_IP)
  {{- if and $pool.handsOff (ne $pool.kv.connector "mooncake") }}
  VLLM_NIXL_SIDE_CHANNEL_HOST: $(POD_IP)
  {{- end }}
  VLLM_HTTP_TIMEOUT_KEEP_ALIVE: 120
  {{- if eq $pool.accelerator "amd" }}
  VLLM_ROCM_USE_AITER: 1 # AMD's own kernels, which vLLM leaves off.
  {{- end }}
  {{- if and $pool.reservedCores (eq $pool.accelerator "cpu") }}
  VLLM_CPU_NUM_OF_RESERVED_CPU: {{ $pool.reservedCores }}
  {{- end }}
keyVariable: VLLM_API_KEY
{{- if include "pdrouter.workerKey" .root | fromJson }}
keyArgs: [--middleware=pdrouter_vllm_key.RequireKey]
modulesPath: /etc/pdrouter
{{- end }}
{{- end }}

{{- define "pdrouter.vllmTransfer" -}}
{{- $connectors := .kv.otherConnectors | default list }}
{{- if .handsOff }}
  {{- /* The first that has a prompt's KV loads it, and only a read ends a prefill worker's lease. */}}
  {{- $connectors = prepend $connectors (include "pdrouter.vllmHandoff" . | fromYaml) }}
{{- end }}
{{- $config := first $connectors | deepCopy }}
{{- if rest $connectors }}
  {{- $config = dict "kv_connector" "MultiConnector" "kv_role" $config.kv_role "kv_connector_extra_config" (dict "connectors" $connectors) }}
{{- end }}
{{- if eq (toString .kv.loadFailurePolicy) "recompute" }}{{ $_ := set $config "kv_load_failure_policy" "recompute" }}{{ end }}
{{- toYaml $config }}
{{- end }}

{{- define "pdrouter.vllmHandoff" -}}
{{- $options := deepCopy (.kv.options | default dict) }}
{{- with .kv.leaseSeconds }}{{ $_ := set $options "kv_lease_duration" . }}{{ end }}
kv_role: {{ get (dict "prefill" "kv_producer" "decode" "kv_consumer" "both" "kv_both") .role }}
{{- if eq .kv.connector "nixl" }}
kv_connector: NixlConnector
{{- $_ := set $options "backends" (list .kv.nixlBackend) }}
{{- $_ := set $options "enforce_handshake_compat" .kv.checkCompatibility }}
{{- else if eq .kv.connector "kvtransfer" }}
kv_connector: KvTransferConnector
kv_connector_module_path: kvtransfer.vllm.connector
{{- else }}
kv_connector: MooncakeConnector
{{- end }}
{{- with $options }}
kv_connector_extra_config: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "pdrouter.engine.sglang" -}}
{{- $pool := .pool }}
repository: lmsysorg/sglang
tag: v{{ $pool.version }}
{{- if include "pdrouter.workerKey" .root | fromJson }}
{{- /* SGLang reads no key from the environment, and the node's process list shows arguments. */}}
command:
  - python3
  - -c
  - >-
    import os, runpy, sys;
    sys.argv.append("--api-key=" + os.environ["WORKER_API_KEY"].strip());
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
{{- else }}
command: [python3, -m, sglang.launch_server]
{{- end }}
healthPath: /health
readyPath: /ready
args:
  - {{ print "--model-path=" $pool.model | quote }}
  - --tp-size={{ $pool.tensorParallel }}
  - --kv-cache-dtype={{ ternary "fp8_e4m3" $pool.kv.dtype (eq $pool.kv.dtype "fp8") }}
  - --page-size={{ $pool.kv.blockSize }}
  - --enable-metrics
  - --enable-cache-report
  {{- /* SGLang reads them from the chat template. */}}
  {{- $detected := ternary "auto" "none" (semverCompare ">=0.5.23" $pool.release) }}
  {{- include "pdrouter.parserFlags" (list $pool (dict "tools" $detected "reasoning" $detected)) | nindent 2 }}
  {{- if gt (int $pool.dataParallel) 1 }}
  - --dp-size={{ $pool.dataParallel }}
  {{- end }}
  {{- if eq $pool.accelerator "cpu" }}
  - --device=cpu
  {{- end }}
  {{- with $pool.attentionBackend }}
  - --attention-backend={{ . }}
  {{- end }}
  {{- if $pool.handsOff }}
  - --disaggregation-mode={{ $pool.role }}
  - --disaggregation-transfer-backend={{ $pool.kv.connector }}
  - --disaggregation-bootstrap-port={{ include "pdrouter.bootstrapPort" . }}
  {{- end }}
  {{- if $pool.kvEvents.enabled }}
  - --kv-events-config
  - {{ include "pdrouter.eventsConfig" . | fromYaml | toJson | quote }}
  {{- end }}
env:
  SGLANG_HOST_IP: $(POD_IP)
  SGLANG_TIMEOUT_KEEP_ALIVE: 120
  SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0 # Or each probe waits its turn for a token.
  {{- if eq $pool.accelerator "amd" }}
  SGLANG_USE_AITER: 1
  {{- end }}
  {{- if and $pool.handsOff (eq $pool.kv.connector "nixl") }}
  SGLANG_DISAGGREGATION_NIXL_BACKEND: {{ $pool.kv.nixlBackend }}
  {{- end }}
keyVariable: WORKER_API_KEY
{{- end }}

{{- define "pdrouter.engine.builtin" -}}
{{- $pool := .pool }}
repository: {{ .root.Values.gateway.image.repository | quote }}
tag: {{ .root.Values.gateway.image.tag | default .root.Chart.AppVersion | quote }}
command: [pdrouter, worker]
healthPath: /health
readyPath: /health
args:
  - {{ print "--model=" $pool.model | quote }}
  - --role={{ $pool.role }}
  - --advertise-host=$(POD_IP)
  {{- with $pool.version }}
  - {{ print "--engine-version=" . | quote }}
  {{- end }}
  - --block-size={{ $pool.kv.blockSize }}
  {{- if ne $pool.kv.dtype "auto" }}
  - --kv-dtype={{ ternary "fp8_e4m3fnuz" $pool.kv.dtype (eq $pool.kv.fp8Encoding "fnuz") }}
  {{- end }}
  {{- if $pool.kvEvents.enabled }}
  - --kv-events-port={{ include "pdrouter.eventsPort" . }}
  - --kv-replay-port={{ include "pdrouter.replayPort" . }}
  {{- end }}
  {{- with $pool.kv.leaseSeconds }}
  - --lease-seconds={{ . }}
  {{- end }}
env: {}
keyVariable: PDROUTER_WORKER_API_KEY
{{- end }}
