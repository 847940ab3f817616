"""The engine process and its worker."""
