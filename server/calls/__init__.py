"""What follows a tool rule's verdict: limits, a person's approval, and the retry of a denial."""
