"""The stored format of a learner's state."""
