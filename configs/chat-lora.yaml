# Fine-tunes a chat model with LoRA, on the assistant's turns of your conversations or instructions:
#   raytrain train chat-lora data.train=chats.jsonl
data:
  kind: chat
model:
  kind: huggingface
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
task:
  kind: lm
  window: 1024
  sample_tokens: 60
optimizer:
  kind: adamw
  lr: 2e-4
  weight_decay: 0
  clip: 1
  schedule: {kind: cosine, warmup_epochs: 0.03}
train:
  epochs: 1
  batch_size: 16
  micro_batch_size: 2
log:
  every_steps: 5
cluster:
  workers: auto
