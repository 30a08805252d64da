# A Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017) on MNIST.
extends: mnist-dcgan
task:
  loss: wgan_gp
  repeats: {discriminator: 2}
optimizer:
  lr: 2e-3
  betas: [0.5, 0.9]
