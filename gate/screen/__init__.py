"""Screens: small classifiers on the hidden states of a frozen model."""
