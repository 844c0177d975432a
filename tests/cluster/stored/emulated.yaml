# Tries the chart on any cluster, with the gateway's image alone. The workers load no model: they
# pace made-up answers as an H200 and an MI350X would.
gateway:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  settings:
    placement: split

poolDefaults:
  engine: builtin
  accelerator: cpu
  model: emulated
  replicas: 2
  resources: {cpu: 250m, memory: 512Mi}
  sharedMemory: 64Mi
  drainSeconds: 30

pools:
  prefill:
    role: prefill
    extraArgs: [--emulate=h200]
  decode:
    role: decode
    extraArgs: [--emulate=mi350x]
