version: 1
pools:
  - name: prefill
    role: prefill
    connector: nixl-push
    workers:
      - url: http://10.0.0.1:8100
        options: {engine_id: prefill-1, tp_size: 2}
  - name: decode
    role: decode
    connector: nixl-push
    workers: [http://10.0.0.2:8200]
