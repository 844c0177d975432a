version: 2
accelerator: chip.yml
model: model.yml
gpus: 2
step_ms: .5
source:
