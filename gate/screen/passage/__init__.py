"""Screens of format versions 1 to 3, which score passages with a host's own model."""
