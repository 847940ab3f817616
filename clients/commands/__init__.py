"""The commands that need a server's address and no model."""
