"""Training the editor and its fault gates."""
