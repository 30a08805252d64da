# Adversarial training on MNIST by PGD, as in Madry et al. (2018).
# Published accuracy (MadryLab), for their own larger network: 98.53% on clean images, and 92.52% under a PGD attack.
extends: mnist
task:
  kind: adversarial
  attack: {kind: pgd, epsilon: 0.3, steps: 40, step_size: 0.01}
model:
  width: 32
  hidden: 1024
optimizer:
  lr: 1e-4
  schedule: {kind: constant}
train:
  steps: 100000
  batch_size: 50
  micro_batch_size: 25
eval:
  attack: {kind: pgd, steps: 100, step_size: 0.01}
