# The GraphSAGE paper's supervised PPI experiment. Choose a column of its table with --set model.aggregator=...
workdir: ../out/ppi-paper
nodes:
  protein: {path: ../data/ppi/nodes.parquet, features: [features], label: label, split: split}
edges:
  interacts: {path: ../data/ppi/edges.parquet}
model: {aggregator: mean, fanouts: [10, 25], dim: 256, replace: true, dropout: 0, layer_norm: false}
train:
  objective: supervised
  inductive: true
  epochs: 10
  batch_size: 512
  learning_rate: 0.01
  schedule: constant
  warmup: 0
  weight_decay: 0
  patience: null
