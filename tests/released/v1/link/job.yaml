edges:
  link:
    directed: false
    dst_type: film
    path: edges.parquet
    src_type: user
    timestamp: timestamp
graph:
  shards: 2
model:
  dim: 8
  fanouts:
  - 5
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
