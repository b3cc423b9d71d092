"""Nearest neighbours among the published vectors, by inner product."""
