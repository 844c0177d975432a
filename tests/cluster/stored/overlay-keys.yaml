keys:
  client: {name: llm-keys, key: client}
  worker: {name: llm-keys, key: worker}
networkPolicy:
  clients:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}
  monitoring:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
