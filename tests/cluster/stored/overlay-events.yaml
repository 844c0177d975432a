gateway:
  settings:
    targets: {ttft_seconds: 2, tpot_seconds: 0.05, refuse_late: true}
poolDefaults:
  kvEvents:
    enabled: true
    settings: {tokenize_seconds: 1}
