# A Fisher GAN (Mroueh and Sercu, 2017) on MNIST.
extends: mnist-dcgan
task:
  loss: fisher
  repeats: {discriminator: 2}
optimizer:
  betas: [0.5, 0.9]
