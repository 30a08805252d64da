# nanoGPT's character-level transformer for one GPU, on tinyshakespeare. Published best validation loss: 1.4697.
extends: shakespeare-gpt-cpu
task:
  window: 256
model:
  layers: 6
  heads: 6
  hidden: 384
  dropout: 0.2
train:
  steps: 5000
  batch_size: 64
  micro_batch_size: 32
eval:
  every_steps: 250
