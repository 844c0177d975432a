version: 1
pools:
  - name: h200
    workers: [http://10.0.0.1:8100, http://10.0.0.2:8100, http://10.0.0.2:8101]
    kv_events:
      port: 5557
      replay_port: 5657
      ports:   # The second worker on 10.0.0.2 needs its own
        - {http_port: 8101, port: 5558, replay_port: 5658}
