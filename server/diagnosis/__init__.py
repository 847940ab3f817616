"""Checks of a host, for the commands: the doctor, and the replay of receipts."""
