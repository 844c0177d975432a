# The fleet of compose.yaml. To put real engines behind that gateway, list their URLs here.
version: 1
placement: split
pools:
  - name: prefill
    role: prefill
    workers: [http://prefill:8000]
  - name: decode
    role: decode
    workers: [http://decode:8000]
