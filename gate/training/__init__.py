"""Training of the condition gate, the screens, and the editor with its fault gates."""
