"""The papers' protocols, run over HTTP."""
