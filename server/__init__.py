"""The server and the `logitgate` command."""
