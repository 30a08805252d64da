# A VAE-GAN (Larsen et al., 2016) on MNIST.
extends: mnist-dcgan
task:
  loss: vae_gan
  kl_weight: 0.2
