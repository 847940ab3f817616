"""One `ResponseEncoder` for each API. An encoder gets only released segments, and no policy."""
