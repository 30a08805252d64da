# raytrain train photos.yaml data.train=photos/ optimizer.lr=1e-3
# The folder has a folder for each class. The new head trains alone for an epoch, and then the rest joins it slowly.
run:
  dir: runs/photos-lr{optimizer.lr}
data:
  kind: images
  train: photos
  valid_fraction: 0.15
  sampling: balanced
model:
  kind: huggingface
  name: microsoft/resnet-50
task:
  resized_crop: 0.6
  flip: true
  color_jitter: 0.2
  mixup: 0.1
optimizer:
  kind: adamw
  lr: 3e-3
  weight_decay: 0.01
  schedule: {kind: cosine, warmup_steps: 5}
  # The norms keep their pretrained statistics: new ones would shift every feature under the head.
  freeze: "*.running_mean"
  groups:
    backbone: {exclude: network.classifier, lr_factor: 0.1, until_epoch: 1}
train:
  epochs: 4
  batch_size: 64
  micro_batch_size: 32
eval:
  metric: macro_f1
cluster:
  workers: auto
tracking:
  experiment: photos
