# An encoder that inverts the frozen generator of a finished `raytrain train mnist-dcgan`.
extends: mnist-dcgan
task:
  kind: gan_encoder
init:
  source: runs/mnist-dcgan
train:
  steps: 1000
eval:
  every_steps: 250
