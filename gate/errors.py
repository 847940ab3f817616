"""The base exception of logitgate, and the exceptions that the gates raise."""


class LogitgateError(Exception):
    """An expected error. The CLI prints its message, which names the cause, with no traceback."""


class ConditionError(LogitgateError):
    """A condition is not `EQ(a,b)` with two six-digit operands."""


class ArtifactError(LogitgateError):
    """A model, gate or editor is missing, damaged, uncertified or made for another host."""


class DataError(LogitgateError):
    """An input file, a result file or a run directory is invalid."""
