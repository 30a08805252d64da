# A small DCGAN (Radford, Metz and Chintala, 2016) on the MNIST digits of LeCun, Cortes and Burges.
data:
  kind: images
  train: https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
  valid_limit: 1000
task:
  kind: gan
  loss: non_saturating
model:
  kind: dcgan
  width: 32
  latent: 16
optimizer:
  lr: 1e-3
  schedule: {kind: stable_decay, decay_fraction: 0.4}
train:
  steps: 2000
  batch_size: 64
  micro_batch_size: 32
eval:
  every_steps: 500
cluster:
  workers: auto
