# Fine-tunes a pretrained ResNet-50 on a folder that has a subfolder of images for each class:
#   raytrain train photos.yaml data.train=photos/ optimizer.lr=1e-3
# Only the new head trains in the first epoch. After that, the backbone trains too, at a tenth of the learning rate.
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
  # BatchNorm keeps its pretrained statistics, because new ones would shift all the features that the head reads.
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
