"""The stages between the engine and an encoder: parsing into segments, and buffering them."""
