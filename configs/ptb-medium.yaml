# The medium LSTM of Zaremba et al. (2014), on the Penn Treebank.
# Published perplexity (tensorflow/models): 86.16 valid, 82.07 test.
extends: ptb-small
task:
  window: 35
model:
  hidden: 650
  dropout: 0.5
  init_range: 0.05
optimizer:
  lr: 35
  clip: 5/35
  schedule: {factor: 0.8, after_epochs: 6}
train:
  epochs: 39
