"""A module here is a value of `model.aggregator`. It defines `Conv`, a Layer built from a LayerShape."""
