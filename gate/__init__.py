"""The gates, the screens and their training. Nothing here imports vLLM or FastAPI."""
