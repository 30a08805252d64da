# The ResNet-56 of He et al. (2016), on CIFAR-10. Published test error: 6.97%.
extends: cifar10-resnet20
model:
  layers: 56
