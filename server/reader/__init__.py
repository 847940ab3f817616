"""The reader: the one small model whose token states every token screen scores."""
