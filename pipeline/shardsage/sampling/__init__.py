"""Neighbours, walks and negatives, drawn through a Reader. Knows no torch."""
