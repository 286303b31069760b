# Tunes a vision-language model with LoRA. docs/guides/images.md is its guide. From the project's root:
#
#     plait train examples/images.yaml
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
data:
  train: examples/ropes/rows.jsonl
  eval: 0.2
  image_processor: {do_image_splitting: false}  # one tile for an image, in place of 17
train:
  batch_size: 8
  epochs: 2
  eval_every: 0.5 epochs
optimizer:
  lr: 2e-4
  warmup: 0.1
output:
  best: eval_loss
