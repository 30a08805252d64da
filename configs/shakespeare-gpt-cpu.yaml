# nanoGPT's character-level transformer for a laptop, on Andrej Karpathy's tinyshakespeare.
# Published validation loss: 1.88, estimated from 20 batches.
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  tokenizer: char
  valid_fraction: 0.1
task:
  kind: lm
  window: 64
model:
  kind: transformer
  layers: 4
  heads: 4
  hidden: 128
  tied: true
optimizer:
  kind: adamw
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  decay: matrices
  clip: 1
  schedule: {kind: cosine, warmup_steps: 100, final_factor: 0.1}
train:
  steps: 2000
  batch_size: 12
  micro_batch_size: 6
eval:
  every_steps: 500
cluster:
  workers: auto
