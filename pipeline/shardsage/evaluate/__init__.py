"""Scores of the published embeddings, beside baselines that do without the graph."""
