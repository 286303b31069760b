# Tunes a mixture of 32 experts with LoRA. docs/guides/mixture.md is its guide. From the project's root:
#
#     plait train examples/mixture.yaml
#     plait train examples/mixture.yaml layout.expert=2    # two ranks, each with half of the experts
model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  lora: {rank: 8}
data:
  train: examples/kitchen.jsonl
  eval: 0.1
  max_length: 2048
train:
  batch_size: 16
  epochs: 2
  eval_every: 0.5 epochs
optimizer:
  lr: 2e-4
  warmup: 0.1
output:
  best: eval_loss
