# A small character-level LSTM, trained on the language reference that comes with Python. It needs no download.
data:
  train: builtin:python-docs
  tokenizer: char
task:
  kind: lm
  window: 64
model:
  kind: lstm
  hidden: 192
  layers: 1
optimizer:
  kind: adam
  lr: 1e-2
  clip: 1
  schedule: {kind: cosine, warmup_steps: 20, final_factor: 0.1}
train:
  epochs: 4
  batch_size: 32
  micro_batch_size: 16
cluster:
  workers: auto
  gpus_per_worker: 0
