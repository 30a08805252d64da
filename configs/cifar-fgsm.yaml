# Adversarial training on CIFAR-10 by FGSM with a random start, as in Wong, Rice and Kolter (2020).
# Published accuracy (locuslab/fast_adversarial): 83.34% on clean images, and 46.06% under a PGD attack.
extends: cifar10-resnet20
data:
  valid_limit: 1000
task:
  kind: adversarial
  attack: {kind: fgsm, random_start: true, epsilon: 8/255, step_size: 10/255}
model:
  kind: preact_resnet
  layers: 18
optimizer:
  lr: 0.2
  weight_decay: 5e-4
  schedule: {kind: triangular, peak_fraction: 0.5}
train:
  epochs: 15
eval:
  attack: {kind: pgd, steps: 20, step_size: 2/255}
