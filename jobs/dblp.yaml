# Authors' fields, from four node types, with default settings. Expects the tables in data/dblp; see docs/benchmarks.md.
workdir: ../out/dblp
nodes:
  author: {path: ../data/dblp/author.parquet, features: [features], label: label, split: split}
  paper: {path: ../data/dblp/paper.parquet, features: [features]}
  term: {path: ../data/dblp/term.parquet, features: [features]}
  venue: {path: ../data/dblp/venue.parquet}
edges:
  wrote: {path: ../data/dblp/author-paper.parquet, src_type: author, dst_type: paper}
  uses: {path: ../data/dblp/paper-term.parquet, src_type: paper, dst_type: term}
  appeared_in: {path: ../data/dblp/paper-venue.parquet, src_type: paper, dst_type: venue}
