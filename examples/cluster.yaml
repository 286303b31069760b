# Tunes all weights of a chat model, on as many ranks as torchrun or Slurm starts. docs/guides/machines.md is its guide.
# From the project's root:
#
#     torchrun --standalone --nproc-per-node=2 -m plait train examples/cluster.yaml output.dir=runs/cluster
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/kitchen.jsonl
  eval: 0.1
  max_length: 4096
train:
  batch_size: 32
  epochs: 2
  eval_every: 0.5 epochs
optimizer:
  lr: 2e-5
  weight_decay: 0.1
  warmup: 0.2
output:
  save_every: 15m
