# The PGD training of Madry et al. (2018). Published (MadryLab): 87.14% clean, and 47.04% under PGD.
# The rate falls at steps 40,000 and 60,000 of 80,000.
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
