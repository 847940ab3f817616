"""A host is a frozen model, its gate, and the checks between them and the caller."""
