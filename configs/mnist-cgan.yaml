# A DCGAN that is told which digit to draw.
extends: mnist-dcgan
model:
  conditional: true
