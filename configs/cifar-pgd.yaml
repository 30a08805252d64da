# Adversarial training on CIFAR-10 by PGD, as in Madry et al. (2018).
# Published accuracy (MadryLab): 87.14% on clean images, and 47.04% under a PGD attack.
# The inherited schedule lowers the learning rate at steps 40,000 and 60,000.
extends: cifar10-resnet20
data:
  valid_limit: 1000
task:
  kind: adversarial
  attack: {kind: pgd, epsilon: 8/255, steps: 10, step_size: 2/255}
model:
  kind: wide_resnet
  layers: 34
  widen: 10
optimizer:
  weight_decay: 2e-4
train:
  steps: 80000
eval:
  attack: {kind: pgd, steps: 20, step_size: 2/255}
