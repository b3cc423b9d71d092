"""A module here is a value of `train.objective`. It defines `Objective`, a subclass of Task."""
