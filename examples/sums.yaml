# Teaches a chat model sums, by GRPO with a reward that checks the answer. docs/guides/grpo.md is its guide. From the
# project's root:
#
#     plait train examples/sums.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: examples/sums.jsonl
  eval: 0.2
  columns: {instruction: question}
train:
  objective: grpo
  batch_size: 4
  steps: 12
  eval_every: 6
optimizer:
  lr: 5e-5
  schedule: constant
generate:
  max_new_tokens: 48
grpo:
  reward: {name: exact_match, pattern: '\d+'}  # the completion's last number
  group_size: 8
output:
  best: eval_reward
