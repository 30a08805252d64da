# A small convolutional net on the MNIST digits of LeCun, Cortes and Burges.
data:
  kind: images
  train: https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
  test: https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz
  valid_limit: 1000
task:
  kind: classifier
model:
  kind: convnet
optimizer:
  kind: adam
  lr: 5e-3
  schedule: {kind: triangular, peak_fraction: 0.4}
train:
  epochs: 5
  batch_size: 100
  micro_batch_size: 50
cluster:
  workers: auto
