# How related two sentences are, by an LSTM that both share. It is for the SICK pairs of Marelli et al. (2014):
#   raytrain train sick-lstm data.train=SICK_train.txt data.valid=SICK_trial.txt init.vectors=glove.6B.50d.txt
data:
  kind: texts
  tokenizer: word
model:
  kind: sentence_lstm
  embedding: 50
  hidden: 150
  dropout: 0.1
task:
  kind: regression
optimizer:
  kind: adam
  lr: 3e-3
  clip: 5
  schedule: cosine
train:
  epochs: 10
  batch_size: 32
  micro_batch_size: 16
cluster:
  workers: auto
