# Fine-tunes a text encoder on texts, or pairs of texts, with labels. For numbers, add task.kind=regression.
#   raytrain train text-classifier data.train=reviews.csv
data:
  kind: texts
model:
  kind: huggingface
  name: distilbert/distilbert-base-uncased
task:
  kind: classifier
optimizer:
  kind: adamw
  lr: 5e-5
  weight_decay: 0
  clip: 1
  schedule: linear
train:
  epochs: 3
  batch_size: 32
  micro_batch_size: 16
cluster:
  workers: auto
