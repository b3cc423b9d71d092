"""Encoders that turn the store's columns into the model's inputs and targets."""
