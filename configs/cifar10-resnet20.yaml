# The ResNet-20 of He et al. (2016), on CIFAR-10 (Krizhevsky, Nair and Hinton). Published test error: 8.75%.
# The learning rate falls after half and after three quarters of the run, which is at epochs 100 and 150.
data:
  kind: images
  train: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
  test: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
  size: 32
task:
  kind: classifier
  crop_padding: 4
  flip: true
model:
  kind: resnet
  layers: 20
optimizer:
  kind: momentum
  lr: 0.1
  weight_decay: 1e-4
  schedule: {kind: milestones, at_fractions: [0.5, 0.75], factor: 0.1}
train:
  epochs: 200
  batch_size: 128
  micro_batch_size: 64
cluster:
  workers: auto
