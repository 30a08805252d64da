# mnist-fgsm with three attack steps instead of one. It is steadier, because a model can overfit a one-step attack.
extends: mnist-fgsm
task:
  attack: {kind: pgd, steps: 3, step_size: 0.15}
  # Without this ramp, the attack is too strong at the start, and the model ends up always predicting one class.
  ramp_epochs: 4
