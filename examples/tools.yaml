# Teaches SmolLM2-135M-Instruct to look a guest's room up with a tool, by GRPO on two CPU ranks. From the project's root:
#
#     plait train examples/tools.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: true
data:
  train: examples/guests.jsonl
  eval: examples/guests_unseen.jsonl
  transform: examples/hotel.py:with_example
layout:
  data: 2
train:
  objective: grpo
  batch_size: 2
  steps: 6
  eval_every: 3
  device: cpu
optimizer:
  lr: 3e-4
  schedule: constant
generate:
  max_new_tokens: 64
  temperature: 0.7
grpo:
  tools: examples/hotel.py:room
  reward: examples/hotel.py:right_room
  max_turns: 2
