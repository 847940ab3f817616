"""Reading training files, and training a screen against a running server."""
