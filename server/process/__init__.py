"""The lifecycle of a server process, and private servers for `doctor`, tests and benchmarks."""
