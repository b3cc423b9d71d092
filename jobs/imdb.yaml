# Films' genres, from four node types, with default settings. Expects the tables in data/imdb; see docs/benchmarks.md.
workdir: ../out/imdb
nodes:
  movie: {path: ../data/imdb/movie.parquet, features: [features], label: label, split: split}
  director: {path: ../data/imdb/director.parquet, features: [features]}
  actor: {path: ../data/imdb/actor.parquet, features: [features]}
  keyword: {path: ../data/imdb/keyword.parquet}
edges:
  directed_by: {path: ../data/imdb/movie-director.parquet, src_type: movie, dst_type: director}
  stars: {path: ../data/imdb/movie-actor.parquet, src_type: movie, dst_type: actor}
  about: {path: ../data/imdb/movie-keyword.parquet, src_type: movie, dst_type: keyword}
