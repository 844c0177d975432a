{{/* Refuses values whose pods would start, look healthy, and then fail or garble requests. */}}
{{- define "pdrouter.check" -}}
{{- range $pool := . }}
  {{- include "pdrouter.checkPool" $pool }}
{{- end }}
{{- $paired := list }}
{{- range $from := . }}
  {{- range $to := $ }}
    {{- $roles := and (ne $from.role "decode") (ne $to.role "prefill") }}
    {{- $alike := and (eq $from.engine $to.engine) (eq $from.servedModelName $to.servedModelName) }}
    {{- /* The gateway is told each FP8 encoding, and a pool with no role needs no partner. */}}
    {{- $encodings := list $from.kv.fp8Encoding $to.kv.fp8Encoding | compact | uniq }}
    {{- $bothFp8 := eq (print $from.kv.dtype $to.kv.dtype) "fp8fp8" }}
    {{- $keptApart := and $bothFp8 (not $from.converts) (eq (len $encodings) 2) (has "both" (list $from.role $to.role)) }}
    {{- if and $from.handsOff $to.handsOff $roles $alike (not $keptApart) (ne $from.name $to.name) }}
      {{- include "pdrouter.checkPair" (list $from $to) }}
      {{- $paired = concat $paired (list $from.name $to.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range . }}
  {{- if not (or (eq .role "both") (has .name $paired)) }}
    {{- fail (printf "pool %s: no other pool takes the other leg of %q on %s. Add one, or set `role: both`." .name .servedModelName .engine) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "pdrouter.checkPool" -}}
{{- $problem := "" }}
{{- $isOurs := and .handsOff (eq .engine "vllm") (eq .kv.connector "kvtransfer") }}
{{- $kvtransferProblem := and $isOurs (include "pdrouter.kvtransferProblem" .) }}
{{- $gpus := 0 }}
{{- range $name, $count := .resources }}{{ if hasSuffix "/gpu" $name }}{{ $gpus = add $gpus $count }}{{ end }}{{ end }}
{{- /* With data-parallel attention, SGLang's ranks share the GPUs of its --tp-size. */}}
{{- $ranks := mul .tensorParallel (ternary 1 .dataParallel (has "--enable-dp-attention" .extraArgs)) }}
{{- if eq .name "gateway" }}
  {{- $problem = "that name is the gateway's. Choose another" }}
{{- else if not .model }}
  {{- $problem = "set `model`" }}
{{- else if and (ne .engine "builtin") (not .version) }}
  {{- $problem = "set `version` to the engine's release" }}
{{- else if and (eq .engine "sglang") (ne .accelerator "nvidia") (not .image.tag) }}
  {{- $problem = "set `image.tag`, as SGLang's plain tags are for NVIDIA" }}
{{- else if and (eq .engine "vllm") (eq .kv.connector "mori") }}
  {{- $problem = "for vLLM, `kv.connector` is nixl, mooncake or kvtransfer" }}
{{- else if and (eq .engine "sglang") (eq .kv.connector "kvtransfer") }}
  {{- $problem = "for SGLang, `kv.connector` is nixl, mooncake or mori" }}
{{- else if $kvtransferProblem }}
  {{- $problem = $kvtransferProblem }}
{{- else if and (ne .engine "vllm") (or .kv.options .kv.otherConnectors (eq (toString .kv.loadFailurePolicy) "recompute")) }}
  {{- $problem = "`kv.options`, `kv.otherConnectors` and `kv.loadFailurePolicy` are for vLLM" }}
{{- else if and (or .handsOff .kv.otherConnectors) (include "pdrouter.flag" (list .extraArgs "--kv-offloading-size")) }}
  {{- $problem = "--kv-offloading-size would replace the pool's KV connector. Put OffloadingConnector in `kv.otherConnectors` instead" }}
{{- else if and .attentionBackend (regexMatch "(^|\\s)(--attention.config|-ac)(\\.|[ =]\\{.*\")backend\\b" (join " " .extraArgs)) }}
  {{- $problem = "--attention-config would name a second attention backend. Name it only in `attentionBackend`" }}
{{- else if and (eq .engine "builtin") (gt (int .dataParallel) 1) }}
  {{- $problem = "a built-in worker has one rank. Raise `replicas`, not `dataParallel`" }}
{{- else if and (ne .engine "builtin") $gpus (gt $ranks $gpus) }}
  {{- $problem = printf "`tensorParallel` and `dataParallel` need %d GPUs, and `resources` asks for %d" $ranks $gpus }}
{{- else if and .handsOff (not .converts) (eq .kv.dtype "fp8") (not .kv.fp8Encoding) }}
  {{- $problem = "set `kv.fp8Encoding`: fn for MI350X and later, fnuz for MI300X and MI325X" }}
{{- else if and .handsOff .overUccl (not (semverCompare ">=0.35" .release)) }}
  {{- $problem = "over UCCL, vLLM before 0.35 loses leases under load and then decodes from reused blocks. Set `version` to 0.35.0 or later, or `kv.nixlBackend: UCX`" }}
{{- else if and .kv.leaseSeconds (not (or .converts (eq (print .engine .kv.connector) "vllmnixl"))) }}
  {{- $problem = "`kv.leaseSeconds` is for vLLM with NIXL or kvtransfer, and for built-in workers" }}
{{- else if and .reservedCores (le (int .resources.cpu) (int .reservedCores)) }}
  {{- $problem = "`resources.cpu` must be a whole number above `reservedCores`" }}
{{- else if and (eq .autoscaling.kind "keda") (not .autoscaling.prometheusUrl) }}
  {{- $problem = "set `autoscaling.prometheusUrl`" }}
{{- else if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
  {{- $problem = "`autoscaling.minReplicas` is above `maxReplicas`" }}
{{- end }}
{{- $checked := "^--(host|port|model|model-path|served-model-name|block-size|page-size|kv-cache-dtype|attention-backend|kv-transfer-config|tensor-parallel-size|tp-size|disaggregation-mode)($|[=.])|^--?tp($|=)" }}
{{- if gt (int .dataParallel) 1 }}{{ $checked = print $checked "|^(--data-parallel-size|--dp-size|--?dp)($|=)" }}{{ end }}
{{- if .kvEvents.enabled }}{{ $checked = print $checked "|^--kv-(events|replay)-" }}{{ end }}
{{- if .revision }}{{ $checked = print $checked "|^--revision($|=)" }}{{ end }}
{{- if .kv.leaseSeconds }}{{ $checked = print $checked "|^--lease-seconds" }}{{ end }}
{{- range .extraArgs }}
  {{- if regexMatch $checked (toString . | replace "_" "-") }}
    {{- $problem = printf "the chart sets %s from a value of its own. Take it out of `extraArgs`" . }}
  {{- end }}
{{- end }}
{{- if $problem }}{{ fail (printf "pool %s: %s." .name $problem) }}{{ end }}
{{- end }}

{{/* What our connector would refuse once the model had loaded, as in kvtransfer/vllm/support.py. */}}
{{- define "pdrouter.kvtransferProblem" -}}
{{- $backends := list "FLASH_ATTN" "FLASHINFER" "TRITON_ATTN" "ROCM_AITER_FA" "ROCM_AITER_UNIFIED_ATTN" "CPU_ATTN" "FLASHMLA" "FLASH_ATTN_MLA" "FLASHINFER_MLA" "CUTLASS_MLA" "TOKENSPEED_MLA" "TRITON_MLA" "ROCM_AITER_MLA" "ROCM_AITER_TRITON_MLA" "CPU_MLA" "AMX_MLA" }}
{{- $otherRanks := include "pdrouter.flag" (list .extraArgs "--(pipeline|decode-context|prefill-context)-parallel-size|-pp|-dcp|-pcp") }}
{{- if not .image.repository -}}
  set `image.repository` to a vLLM image in which pdrouter is installed, as the kvtransfer connector is part of it
{{- else if not (regexMatch "^(1( 1)*)?$" $otherRanks) -}}
  the kvtransfer connector takes no pipeline or context parallelism. Set `kv.connector: nixl`
{{- else if and .attentionBackend (not (has (upper .attentionBackend) $backends)) -}}
  the kvtransfer connector cannot read the KV of {{ .attentionBackend }}. Choose one of {{ join ", " $backends }}
{{- else if and (eq .kv.dtype "fp8_e5m2") (ne (upper .attentionBackend) "FLASHINFER") -}}
  the kvtransfer connector reads fp8_e5m2 only with `attentionBackend: FLASHINFER`
{{- else if and (eq .accelerator "cpu") (ne .kv.dtype "auto") -}}
  on a CPU, the kvtransfer connector reads only `kv.dtype: auto`
{{- end }}
{{- end }}

{{- define "pdrouter.checkPair" -}}
{{- $from := first . }}
{{- $to := last . }}
{{- $pair := printf "pool %s cannot hand KV to pool %s" $from.name $to.name }}
{{- $isVllmNixl := and (eq $from.engine "vllm") (eq $from.kv.connector "nixl") }}
{{- $same := ternary (list) (list "connector") (eq $from.engine "builtin") }}
{{- if not $from.converts }}
  {{- $same = concat $same (list "nixlBackend" "dtype" "blockSize") }}
  {{- if eq $from.kv.dtype "fp8" }}{{ $same = append $same "fp8Encoding" }}{{ end }}
{{- end }}
{{- if $isVllmNixl }}{{ $same = concat $same (list "checkCompatibility" "leaseSeconds") }}{{ end }}
{{- range $same }}
  {{- if ne (toString (get $from.kv .)) (toString (get $to.kv .)) }}
    {{- fail (printf "%s: `kv.%s` is %v and %v. Make them equal." $pair . (get $from.kv .) (get $to.kv .)) }}
  {{- end }}
{{- end }}
{{- /* No engine compares this, and the KV of other weights decodes without an error. */}}
{{- $revisions := list ($from.revision | default "") ($to.revision | default "") }}
{{- if rest (uniq $revisions) }}
  {{- fail (printf "%s: `revision` is %q and %q. Make them equal." $pair (first $revisions) (last $revisions)) }}
{{- end }}
{{- if and (not $from.converts) (mod $from.tensorParallel $to.tensorParallel) (mod $to.tensorParallel $from.tensorParallel) }}
  {{- fail (printf "%s: one `tensorParallel` must divide the other." $pair) }}
{{- end }}
{{- if and $isVllmNixl $from.kv.checkCompatibility }}
  {{- $remedy := "or turn `kv.checkCompatibility` off on both and compare their answers with one server's" }}
  {{- range list "version" "model" }}
    {{- if ne (get $from .) (get $to .) }}
      {{- fail (printf "%s: `%s` is %q and %q. Make them equal, %s." $pair . (get $from .) (get $to .) $remedy) }}
    {{- end }}
  {{- end }}
  {{- $theirs := include "pdrouter.hashedFlags" $to | fromYaml }}
  {{- range $what, $ours := include "pdrouter.hashedFlags" $from | fromYaml }}
    {{- if ne $ours (get $theirs $what) }}
      {{- fail (printf "%s: in `extraArgs`, %s is %q and %q. Make them equal, %s." $pair $what $ours (get $theirs $what) $remedy) }}
    {{- end }}
  {{- end }}
  {{- with include "pdrouter.attentionProblem" . }}
    {{- fail (printf "%s: %s, %s." $pair . $remedy) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What vLLM's handshake compares, of all that `extraArgs` can set. */}}
{{- define "pdrouter.hashedFlags" -}}
"--dtype": {{ include "pdrouter.flag" (list .extraArgs "--dtype") | default "auto" | quote }}
"--disable-hybrid-kv-cache-manager": {{ include "pdrouter.flag" (list .extraArgs "--disable-hybrid-kv-cache-manager") | default "false" | quote }}
{{- /* These drafts have layers in the KV cache. */}}
the EAGLE or MTP draft: {{ include "pdrouter.flag" (list .extraArgs "--speculative-config|-sc") | lower | regexFind "eagle3?|mtp" | default "none" | quote }}
{{- end }}

{{/* vLLM's handshake compares the names of two pools' attention backends. */}}
{{- define "pdrouter.attentionProblem" -}}
{{- $from := first . }}
{{- $to := last . }}
{{- $backends := list $from.attentionBackend $to.attentionBackend | sortAlpha | uniq }}
{{- $accelerators := list $from.accelerator $to.accelerator | uniq }}
{{- /* Even two NVIDIA generations choose different ones. */}}
{{- $oneModel := eq (join "," $accelerators) "cpu" }}
{{- range list "pdrouter/accelerator" "nvidia.com/gpu.product" "amd.com/gpu.product-name" }}
  {{- $model := get $from.nodeSelector . }}
  {{- if and $model (eq $model (get $to.nodeSelector .)) }}{{ $oneModel = eq (len $accelerators) 1 }}{{ end }}
{{- end }}
{{- if and (has "cpu" $accelerators) (gt (len $accelerators) 1) -}}
  a CPU has an attention backend that no GPU has. Serve whole
{{- else if eq (join "," $backends) "FLASH_ATTN,ROCM_AITER_FA" }}
  {{- /* AITER's gives FLASH_ATTN as its name, and NIXL counts in its kernel's blocks. */}}
  {{- if not (has (int $from.kv.blockSize) (list 16 32)) -}}
    ROCM_AITER_FA has no blocks of {{ $from.kv.blockSize }} tokens. Set `kv.blockSize` to 32
  {{- end }}
{{- else if gt (len $backends) 1 -}}
  `attentionBackend` is {{ quote $from.attentionBackend }} and {{ quote $to.attentionBackend }}. Make them equal
{{- else if not (or $from.attentionBackend $oneModel) -}}
  each GPU model chooses its own attention backend. Select one model in `nodeSelector`, or set `attentionBackend` (TRITON_ATTN runs on NVIDIA and AMD, and so does TRITON_MLA, which an MLA model needs)
{{- end }}
{{- end }}
