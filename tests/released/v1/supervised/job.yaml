edges:
  link:
    path: edges.parquet
graph:
  shards: 2
model:
  dim: 8
  fanouts:
  - 3
  - 4
nodes:
  node:
    features:
    - x
    - colour
    label: label
    path: nodes.parquet
    split: split
train:
  batch_size: 32
  checkpoint_seconds: 0
  epochs: 4
  precision: fp32
workdir: out
