"""Authentication of callers, verification of grants, and rate limits."""
