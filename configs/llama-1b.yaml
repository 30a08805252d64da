# A Llama of 1.1 billion parameters, sharded over 8 GPUs, on 20 billion tokens from Parquet files with a `text` column.
# The shape and the optimizer follow TinyLlama (Zhang et al., 2024), with half its batch: a million tokens.
# Set data.train and run.dir to places in your own bucket.
data:
  train: s3://my-bucket/fineweb/*.parquet
  tokenizer: openai-community/gpt2
  valid_limit: 10_000_000
task:
  kind: lm
  window: 2048
model:
  kind: llama
  hidden: 2048
  layers: 22
  heads: 32
  kv_heads: 4
  mlp_hidden: 5632
  tied: true
optimizer:
  kind: adamw
  lr: 4e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay: matrices
  clip: 1
  schedule: {kind: cosine, warmup_steps: 2000, final_factor: 0.1}
train:
  steps: 19073
  batch_size: 512
  micro_batch_size: 4
  shard_model: true
eval:
  every_steps: 500
cluster:
  workers: 8
  gpus_per_worker: 1
