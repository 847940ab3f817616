"""vLLM's API handlers on a client that leads through the gate, and the wire formats."""
