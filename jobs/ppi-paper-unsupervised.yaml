# The GraphSAGE paper's PPI experiment without labels; `evaluate` then fits a logistic probe.
# The paper makes one pass over 50 walks from each node. An epoch here is one pair from each, so this is far shorter.
workdir: ../out/ppi-paper-unsupervised
nodes:
  protein: {path: ../data/ppi/nodes.parquet, features: [features], label: label, split: split}
edges:
  interacts: {path: ../data/ppi/edges.parquet}
model: {aggregator: mean, fanouts: [10, 25], dim: 256, replace: true, dropout: 0, layer_norm: false}
train:
  objective: unsupervised
  inductive: true
  epochs: 1
  batch_size: 512
  walk_length: 5
  negatives: 20
  negative_weight: 20
  temperature: 1
  learning_rate: 0.0001
  schedule: constant
  warmup: 0
  weight_decay: 0
