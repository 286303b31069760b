# Teaches a chat model to prefer right answers, by DPO with LoRA. docs/guides/dpo.md is its guide. From the project's root:
#
#     plait train examples/dpo.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: examples/preferences.jsonl
  eval: 0.2
  max_length: 2048
  overlong: drop
train:
  objective: dpo
  batch_size: 8
  epochs: 2
  eval_every: 0.5 epochs
optimizer:
  lr: 5e-5
  warmup: 0.1
dpo:
  beta: 0.1
output:
  best: eval_loss
