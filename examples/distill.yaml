# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct on two CPU ranks. From the project's root:
#
#     plait train examples/distill.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/kitchen.jsonl
  eval: 0.2
layout:
  data: 2
  zero: 3
train:
  objective: distill
  batch_size: 8
  steps: 12
  eval_every: 3
  device: cpu
optimizer:
  lr: 4e-5
  warmup: 2
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
