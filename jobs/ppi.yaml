# The best settings that we found for PPI: multi-label, tested on two graphs that training never sees.
workdir: ../out/ppi
nodes:
  protein: {path: ../data/ppi/nodes.parquet, features: [features], label: label, split: split}
edges:
  interacts: {path: ../data/ppi/edges.parquet}
train: {inductive: true}
