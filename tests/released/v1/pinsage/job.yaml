edges:
  link:
    directed: false
    dst_type: film
    path: edges.parquet
    split: split
    src_type: user
graph:
  shards: 2
model:
  dim: 8
  fanouts:
  - 3
  - 4
  kind: pinsage
nodes:
  film:
    display: title
    features:
    - x
    path: nodes.parquet
train:
  batch_size: 64
  epochs: 2
  precision: fp32
workdir: out
