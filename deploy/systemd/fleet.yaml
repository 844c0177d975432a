# One H200 host that prefills and one MI350X host that decodes, with a vLLM server for each GPU.
version: 1
host: 0.0.0.0
api_keys:
  - ${CLIENT_KEY}
limits:
  drain_delay_seconds: 10 # Longer than the load balancer takes to see /ready fail.
pools:
  - name: h200
    role: prefill
    api_key: ${WORKER_KEY}
    kv: {dtype: fp8_e4m3fn, block_size: 64}
    workers: [http://h200-1:8100, http://h200-1:8101]
  - name: mi350x
    role: decode
    api_key: ${WORKER_KEY}
    kv: {dtype: fp8_e4m3fn, block_size: 64}
    workers: [http://mi350x-1:8100, http://mi350x-1:8101]
