# Tunes a chat model with LoRA. docs/guides/chat.md is its guide. From the project's root:
#
#     plait train examples/chat.yaml
#     plait train examples/chat.yaml model.quantize=nf4    # QLoRA, which needs plait[quantize]
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
data:
  train: [examples/chats.jsonl, examples/kitchen.jsonl]
  eval: 0.1
  max_length: 2048
train:
  batch_size: 16
  epochs: 3
  eval_every: 0.5 epochs
  patience: 3
  sample_prompts: ["Which knot joins two ropes?", "Why does rice stick together?"]
optimizer:
  lr: 2e-4
  warmup: 0.1
generate:
  max_new_tokens: 64
output:
  best: eval_loss
