"""Verification of receipts and of the audit log. All input is untrusted."""
