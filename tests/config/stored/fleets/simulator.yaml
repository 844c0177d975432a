version: 1
pools:
  - name: h200
    simulated: {profile: h200, workers: 4}
  - name: mi350x
    simulated: {profile: mi350x, workers: 4}
targets: {ttft_seconds: 3, tpot_seconds: 0.08}
