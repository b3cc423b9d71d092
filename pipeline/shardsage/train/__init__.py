"""Graph store to model."""
