"""Training of a screen on cached hidden states, in NumPy only."""
