# Node classification with default settings. Expects the tables in data/cora; see docs/benchmarks.md.
workdir: ../out/cora
nodes:
  paper: {path: ../data/cora/nodes.parquet, features: [features], label: label, split: split}
edges:
  cites: {path: ../data/cora/edges.parquet}
