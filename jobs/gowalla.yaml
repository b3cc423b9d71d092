# The best settings that we found for Gowalla, chosen on validation edges. Expects the tables in data/gowalla.
workdir: ../out/gowalla
nodes:
  user: {path: ../data/gowalla/users.parquet}
  place: {path: ../data/gowalla/items.parquet}
edges:
  visited: {path: ../data/gowalla/interactions.parquet, src: user, dst: item, src_type: user, dst_type: place, split: split}
train: {epochs: 12, id_weight_decay: 0.2}
