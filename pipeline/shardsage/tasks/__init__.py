"""What a model can learn: examples, losses, metrics and baselines."""
