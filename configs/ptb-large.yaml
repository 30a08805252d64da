# The large LSTM of Zaremba et al. (2014), on the Penn Treebank.
# Published perplexity (tensorflow/models): 82.62 valid, 78.29 test.
extends: ptb-medium
model:
  hidden: 1500
  dropout: 0.65
  init_range: 0.04
optimizer:
  clip: 10/35
  schedule: {factor: 1/1.15, after_epochs: 14}
train:
  epochs: 55
