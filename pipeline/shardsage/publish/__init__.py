"""Runs: their manifests, the checks before LATEST moves, rollback and retention."""
