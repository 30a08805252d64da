# GPT-2 small (Radford et al., 2019), on 10 billion tokens from Parquet files with a `text` column, such as FineWeb's.
# The optimizer and the batch of half a million tokens follow GPT-3's smallest model (Brown et al., 2020).
# Set data.train and run.dir to places in your own bucket.
data:
  train: s3://my-bucket/fineweb/*.parquet
  tokenizer: openai-community/gpt2
  valid_limit: 10_000_000
task:
  kind: lm
  window: 1024
model:
  kind: transformer
  hidden: 768
  layers: 12
  heads: 12
  tied: true
  bias: true
optimizer:
  kind: adamw
  lr: 6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay: matrices
  clip: 1
  schedule: {kind: cosine, warmup_steps: 715, final_factor: 0.1}
train:
  steps: 19073
  batch_size: 512
  micro_batch_size: 16
  compile: true
eval:
  every_steps: 500
cluster:
  workers: auto
