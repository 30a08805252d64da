# shakespeare-gpt-cpu with rotary positions and the Muon optimizer.
# It reaches that config's validation loss on a fifth of the tokens.
extends: shakespeare-gpt-cpu
model:
  positions: rotary
optimizer:
  kind: muon
  lr: 1.4e-2
  momentum: 0.9
  schedule: {kind: stable_decay, warmup_steps: 10, decay_fraction: 0.6, final_factor: 0}
train:
  steps: 280
  batch_size: 16
  micro_batch_size: 8
  # Muon's update takes about as long as a micro-batch, so the workers divide it among them.
  shard_optimizer: true
eval:
  every_steps: 70
