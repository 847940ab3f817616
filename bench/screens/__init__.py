"""The screens on public data that training never saw."""
