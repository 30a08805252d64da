# FGSM with a random start, as in Wong, Rice and Kolter (2020).
# Published (locuslab/fast_adversarial): 98.50% clean, and 88.77% under this PGD with eval.attack.restarts=10.
# The second figure varies widely from run to run: see docs/results.md.
extends: mnist
task:
  kind: adversarial
  attack: {kind: fgsm, random_start: true, epsilon: 0.3, step_size: 0.375}
train:
  epochs: 10
eval:
  attack: {kind: pgd, steps: 50, step_size: 0.01}
