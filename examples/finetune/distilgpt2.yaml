# Fine-tunes DistilGPT-2 on a text file, by default tinyshakespeare:
#   raytrain train distilgpt2.yaml data.train=book.txt
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
model:
  kind: huggingface
  name: distilbert/distilgpt2
task:
  window: 128
  sample_tokens: 60
optimizer:
  kind: adamw
  lr: 1e-4
  clip: 1
  schedule: {kind: cosine, warmup_steps: 10}
train:
  epochs: 1
  batch_size: 8
  micro_batch_size: 4
eval:
  at_start: true
cluster:
  workers: auto
