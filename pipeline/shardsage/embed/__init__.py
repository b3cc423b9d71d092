"""Graph store and model to Parquet."""
