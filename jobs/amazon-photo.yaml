# Node classification with default settings. Expects the tables in data/amazon-photo; see docs/benchmarks.md.
workdir: ../out/amazon-photo
nodes:
  product: {path: ../data/amazon-photo/nodes.parquet, features: [features], label: label, split: split}
edges:
  bought_with: {path: ../data/amazon-photo/edges.parquet}
