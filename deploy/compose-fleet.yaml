# The fleet of compose.yaml. To put real engines behind its gateways, list their URLs here.
version: 1
placement: split
replicas:
  addresses: [gateway-1, gateway-2]
  tls: {cert_file: /link/link.crt, key_file: /link/link.key, ca_file: /link/link.crt}
pools:
  - name: prefill
    role: prefill
    workers: [http://prefill:8000]
  - name: decode
    role: decode
    workers: [http://decode:8000]
