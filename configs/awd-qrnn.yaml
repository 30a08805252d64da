# AWD-QRNN (Merity, Keskar and Socher, 2018) on the Penn Treebank.
# Published perplexity (salesforce/awd-lstm-lm): 60.6 valid, 58.3 test.
extends: awd-lstm
model:
  kind: qrnn
  hidden: 1550
  layers: 4
  layer_dropout: 0.3
  weight_drop: 0.1
optimizer:
  clip: 0.2
train:
  epochs: 550
