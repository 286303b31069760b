# Teaches distilgpt2 to write positive continuations, with GRPO on two CPU ranks. From the project's root:
#
#     plait train examples/grpo.yaml
model:
  name: distilbert/distilgpt2
data:
  train: examples/openings.jsonl
  eval: examples/openings_unseen.jsonl
layout:
  data: 2
  zero: 3
train:
  objective: grpo
  batch_size: 6
  steps: 16
  eval_every: 8
  device: cpu
optimizer:
  lr: 5e-5
  schedule: constant
generate:
  max_new_tokens: 16
grpo:
  reward: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  beta: 0.04
