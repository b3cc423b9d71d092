# The best settings that we found for PPI: multi-label, tested on two graphs that training never sees.
workdir: ../out/ppi
nodes:
  protein: {path: ../data/ppi/nodes.parquet, features: [features], label: label, split: split}
edges:
  interacts: {path: ../data/ppi/edges.parquet}
# The outer hop is averaged where the features lie, so a fanout that takes nearly every neighbour is cheap.
model: {fanouts: [25, 500], dim: 512, dense_layers: 1, layer_norm: true, normalize: none, dropout: 0.05}
train: {inductive: true, epochs: 45, batch_size: 512, learning_rate: 0.003, patience: null}
