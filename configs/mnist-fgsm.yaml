# Adversarial training on MNIST by FGSM with a random start, as in Wong, Rice and Kolter (2020).
# Published accuracy (locuslab/fast_adversarial): 98.50% on clean images, and 88.77% under the PGD attack below with
# eval.attack.restarts=10. The accuracy under attack varies widely from run to run: see docs/results.md.
extends: mnist
task:
  kind: adversarial
  attack: {kind: fgsm, random_start: true, epsilon: 0.3, step_size: 0.375}
train:
  epochs: 10
eval:
  attack: {kind: pgd, steps: 50, step_size: 0.01}
