# A conditional DCGAN on MNIST: both networks are given the digit's class.
extends: mnist-dcgan
model:
  conditional: true
