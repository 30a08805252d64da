# The LSTM with tied embedding and output weights from pytorch/examples (word_language_model), on the Penn Treebank.
# Published test perplexity: 110.44 after 6 epochs, and 87.17 after 40.
extends: ptb-small
task:
  window: 35
model:
  dropout: 0.2
  tied: true
  init_range: null
optimizer:
  schedule: {kind: plateau, factor: 0.25}
train:
  epochs: 6
