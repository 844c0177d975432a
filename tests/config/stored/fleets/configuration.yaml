version: 1
host: 0.0.0.0
api_keys:
  - ${CLIENT_KEY}
admin_key: ${ADMIN_KEY}
targets:
  ttft_seconds: 3
  tpot_seconds: 0.08
limits:
  queue_length: 256
pools:
  - name: h200
    role: prefill
    kv: {dtype: fp8_e4m3fn}
    workers:
      - http://10.0.0.1:8100
      - url: http://10.0.0.2:8100
        name: h200-spare
  - name: mi350x
    role: decode
    kv: {dtype: fp8_e4m3fn}
    workers:
      - http://10.0.1.1:8200
