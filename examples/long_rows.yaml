# Trains on rows of 8,192 tokens, from plait's own manual. docs/guides/long-rows.md is its guide. From the project's root:
#
#     plait train examples/long_rows.yaml
#     plait train examples/long_rows.yaml layout.context=2    # two ranks, each with half of every row
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  train: docs/*.md
  max_length: 8192
layout:
  recompute: 1
train:
  batch_size: 1
  steps: 4
optimizer:
  lr: 2e-5
  warmup: 0.25
