# Continues a base model's pre-training, on plait's own manual. docs/guides/pretraining.md is its guide. From the
# project's root:
#
#     plait train examples/pretraining.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: docs/*.md
  eval: CONTRIBUTING.md
  max_length: 1024
  streaming: true
train:
  batch_size: 4
  steps: 20
  eval_every: 10
optimizer:
  lr: 5e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: wsd
  warmup: 0.1
