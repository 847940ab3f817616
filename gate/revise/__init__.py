"""The fault gate: a hidden state selects KEEP or REPLACE, and an executor applies the edit."""
