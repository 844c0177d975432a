poolDefaults:
  attentionBackend: ""
  kv: {checkCompatibility: false}
