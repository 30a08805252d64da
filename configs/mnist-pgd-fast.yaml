# mnist-fgsm with three attack steps, which the model does not learn to evade as it can one.
extends: mnist-fgsm
task:
  attack: {kind: pgd, steps: 3, step_size: 0.15}
  # Met at full strength from the start, this attack leaves a model that always gives one answer.
  ramp_epochs: 4
