# Will this rating be negative? Default settings. Expects the tables in data/bitcoin-alpha; see docs/benchmarks.md.
workdir: ../out/bitcoin-alpha
edges:
  rates: {path: ../data/bitcoin-alpha/ratings.parquet, timestamp: timestamp, features: [rating]}
labels:
  negative: {path: ../data/bitcoin-alpha/labels.parquet, src: src, dst: dst, label: label, timestamp: timestamp, split: split}
