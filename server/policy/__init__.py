"""A host's policy, its judges and their input. This package imports neither vLLM nor HTTP."""
