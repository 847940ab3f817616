"""The EOS gate: a condition shifts the end-of-sequence logit of the first token."""
