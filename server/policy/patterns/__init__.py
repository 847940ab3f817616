"""Finding secrets and personal data in whole texts and in streams."""
