gateway:
  image:
    repository: pdrouter # Build deploy/Dockerfile and push it where your cluster can pull.
    tag: "" # The chart's appVersion, unless given.
  replicas: 2 # They route as one.
  processes: 1 # That relay tokens in each replica. One uses up to a core.
  # A Secret with tls.crt, tls.key and ca.crt, for the link between replicas. Whoever has a
  # certificate from that authority can join them. Unless given, the chart makes one and keeps it.
  linkSecret: ""
  # Once told to stop, a gateway serves on for the delay while the Service forgets it, and then
  # gives running answers the drain time.
  drainDelaySeconds: 10
  drainSeconds: 300
  # More of the fleet file, such as placement, policy, targets, limits, aliases and drain.
  settings: {}
  # OpenTelemetry spans.
  tracing:
    endpoint: "" # An OTLP collector, such as http://collector.monitoring:4318. Off unless given.
    protocol: http/protobuf # Or grpc, usually on port 4317.
    sampleRatio: 1 # Of the requests whose clients have not decided.
    headers: {} # {name: SECRET, key: ENTRY}, which holds them as name=value,name=value.
  # Writes the traffic as a trace, with no text. The claim must let every gateway write. With none,
  # a pod's files are on its node's disk, and go with it.
  record: {enabled: false, claim: ""}
  # With no keys for clients: serve whoever reaches it, even with keys.worker or beyond the cluster.
  allowAnonymous: false
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # Laid over a request of a core and 512Mi, and a limit of 4Gi, for each process. A CPU limit would
  # only stall tokens.
  resources: {}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# Keys come from Secrets that you make. Each is {name: SECRET, key: ENTRY}, or {} for none.
keys:
  client: {} # What clients send. Without one, whoever reaches the Service can use it.
  admin: {} # Allows changes through /admin.
  worker: {} # What the workers require, and the gateway sends.
  generateWorker: true # With no keys.worker, the chart makes a key and keeps it across upgrades.
  record: {} # What a recording's ids are made with. Unless given, the chart makes one and keeps it.
  huggingFace: {} # For gated models.

# Teams that share the fleet, as in the fleet file, but each key is {name: SECRET, key: ENTRY}.
tenants: []

# Pools by name. Each takes any key of poolDefaults, and maps are merged.
pools: {}

poolDefaults:
  engine: vllm # Or sglang, or builtin for `pdrouter worker`.
  version: "" # The engine's release, such as 0.35.0.
  accelerator: nvidia # Or amd, or cpu.
  image:
    repository: "" # The engine's own image for the accelerator, unless given.
    tag: "" # v<version>, unless given.
  model: "" # A Hugging Face name, or a path in the pod.
  revision: "" # A commit of that name. Otherwise pods that start after a push get other weights.
  # Workers with different labels pair only if the probe passes. The engine's version, unless given.
  revisionLabel: ""
  servedModelName: "" # What clients ask for. The model, unless given.
  role: both # Or prefill, or decode.
  replicas: 1
  tensorParallel: 1
  dataParallel: 1 # Ranks in each pod. The gateway routes to each one.
  maxInflight: 0 # The most requests that the gateways give one rank. With 0, their default.
  # How the engine finds tool calls and reasoning in a model's text: a parser's name, none, or auto
  # for that of the model's family.
  parsers: {tools: auto, reasoning: auto}
  attentionBackend: ""
  kv:
    connector: nixl # Or mooncake. vLLM also has kvtransfer, which converts, and SGLang has mori.
    nixlBackend: UCX # Or UCCL, if the image's NIXL has that plugin.
    dtype: auto # Or fp8, or fp8_e5m2.
    fp8Encoding: "" # For fp8 on AMD: fn for MI350X and later, fnuz for MI300X and MI325X.
    blockSize: 64
    # How long a prefill worker holds unread KV, for the engine and the gateway alike. With 0, it
    # is the engine's default, or over UCCL a minute more than limits.first_token_seconds.
    leaseSeconds: 0
    checkCompatibility: true # vLLM's check of version, model and attention backend over NIXL.
    # The rest is for vLLM.
    loadFailurePolicy: fail # The gateway then tries again. Or recompute, on the decode worker.
    options: {} # More of kv_connector_extra_config, such as kvtransfer's wire_dtype.
    otherConnectors: [] # Whole --kv-transfer-config objects to run too, such as an offloader's.
  # Route by what each worker says that its cache holds.
  kvEvents:
    enabled: false
    settings: {} # More of the pool's `kv_events`, such as tokenize_seconds and max_blocks.
  # Both the requests and the limits, so that the kubelet can align cores, GPU and NIC.
  resources: {cpu: 4, memory: 32Gi}
  reservedCores: 0 # Of those, how many are kept from compute threads for HTTP and KV transfer.
  sharedMemory: 8Gi
  # Run as root with IPC_LOCK alone, so that RDMA can pin memory. No restricted policy admits it.
  ipcLock: false
  cacheClaim: "" # A PersistentVolumeClaim for downloaded models. Otherwise each pod downloads.
  modelStorage: "" # The node's disk that such a download needs, such as 200Gi, for the scheduler.
  startupSeconds: 1800
  # How long a deleted pod lives on, with no new requests. Set it above your longest answer.
  drainSeconds: 120
  rollout: {maxSurge: 1, maxUnavailable: 0, minReadySeconds: 5}
  autoscaling:
    kind: none # Or keda, or hpa. They follow the workers that the gateway says the pool wants.
    minReplicas: 1
    maxReplicas: 8
    prometheusUrl: "" # For KEDA.
  topology: {} # Such as {leaf: rack-7}.
  extraArgs: []
  env: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  podAnnotations: {}
  podSecurityContext: {} # Laid over the chart's own.

networkPolicy:
  enabled: true
  clients: [{podSelector: {}}] # Who may call the gateway: by default, this namespace.
  monitoring: [] # Who else may reach the gateway's and the workers' HTTP ports.

listenAddress: 0.0.0.0 # "::" in an IPv6 cluster.
imagePullSecrets: []
openshift: false # Leave user and group ids to the cluster. Also on where its API is seen.
