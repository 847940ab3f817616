"""Calling guard models over HTTP."""
