"""The signed, append-only record of every decision."""
