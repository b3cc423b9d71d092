"""Side-by-side benchmarks. docs/benchmarks.md has their commands and current results."""
