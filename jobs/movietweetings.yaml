# Films for users, from ratings, with default settings. Expects the tables in data/movietweetings-100k.
workdir: ../out/movietweetings
nodes:
  user: {path: ../data/movietweetings-100k/users.parquet}
  film: {path: ../data/movietweetings-100k/items.parquet, features: [features], display: title}
edges:
  rated:
    path: ../data/movietweetings-100k/interactions.parquet
    src: user
    dst: item
    src_type: user
    dst_type: film
    weight: weight
    timestamp: timestamp
    split: split
