version: 1
hardware:
  - accelerator: h200
    count: 2
    hosts: [10.0.0.1]
  - accelerator: mi350x
    count: 1
    per_host: 4
    link_gbit_per_s: 200
    hosts: [10.0.0.3]
