# Fraud among firms in three relations, with default settings. Expects the tables in data/fdcompcn; see docs/benchmarks.md.
workdir: ../out/fdcompcn
nodes:
  company: {path: ../data/fdcompcn/company.parquet, features: [features], label: label, split: split}
edges:
  invests: {path: ../data/fdcompcn/invest_bc2bc.parquet}
  supplies: {path: ../data/fdcompcn/provide_bc2bc.parquet}
  sells: {path: ../data/fdcompcn/sale_bc2bc.parquet}
