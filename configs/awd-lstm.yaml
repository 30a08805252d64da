# AWD-LSTM (Merity, Keskar and Socher, 2018) on the Penn Treebank.
# Published perplexity (salesforce/awd-lstm-lm): 61.2 valid, 58.8 test.
extends: ptb-small
task:
  window: 70
  variable_window: true
  activation_penalty: 2
  temporal_penalty: 1
model:
  kind: awd_lstm
  embedding: 400
  hidden: 1150
  layers: 3
  tied: true
  dropout: 0.4
  input_dropout: 0.4
  layer_dropout: 0.25
  embedding_dropout: 0.1
  weight_drop: 0.5
optimizer:
  lr: 30
  weight_decay: 1.2e-6
  clip: 0.25
  schedule: {kind: constant}
  average: {kind: triggered, window: 5}
train:
  epochs: 500
