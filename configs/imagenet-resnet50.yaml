# ResNet-50 (He et al., 2016) on ImageNet (Russakovsky et al., 2015), by torchvision's first recipe. Its published
# top-1 accuracy is 76.13%. It needs `pip install timm`. The shards are gated: accept their terms on the hub and set
# HF_TOKEN, or name your own copy in data.train and data.valid.
data:
  kind: webdataset
  train: hf://datasets/timm/imagenet-1k-wds/imagenet1k-train-{0000..1023}.tar
  valid: hf://datasets/timm/imagenet-1k-wds/imagenet1k-validation-{00..63}.tar
  size: 224
  resized_crop: 0.08
  center_crop: 0.875  # As scaling to 256 and cropping to 224 does.
  loaders: 8
task:
  kind: classifier
  flip: true
model:
  kind: timm
  name: resnet50
  pretrained: false
optimizer:
  kind: momentum
  lr: 0.1
  weight_decay: 1e-4
  schedule: {kind: milestones, at_epochs: [30, 60], factor: 0.1}
train:
  epochs: 90
  batch_size: 256
  micro_batch_size: 32
cluster:
  workers: auto
