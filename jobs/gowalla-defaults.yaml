# Places for users, from visits alone, with default settings. Expects the tables in data/gowalla.
workdir: ../out/gowalla-defaults
nodes:
  user: {path: ../data/gowalla/users.parquet}
  place: {path: ../data/gowalla/items.parquet}
edges:
  visited: {path: ../data/gowalla/interactions.parquet, src: user, dst: item, src_type: user, dst_type: place, split: split}
