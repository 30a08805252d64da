# Teaches a chat model to prefer your chosen answers to the rejected ones, by DPO (Rafailov et al., 2023) with LoRA:
#   raytrain train dpo-lora data.train=preferences.jsonl
extends: chat-lora
data:
  kind: preferences
task:
  kind: dpo
  beta: 0.1
optimizer:
  lr: 1e-5
train:
  micro_batch_size: 1
