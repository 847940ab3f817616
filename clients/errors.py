"""The client's exceptions. Both are subclasses of `LogitgateError`."""

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.receipts import AnswerReceipt


class APIError(LogitgateError):
    """The server returned an error response, or one that does not match its schema."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        retry_after: float | None = None,
        receipt: AnswerReceipt | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after
        self.receipt = receipt
        """The denial's receipt, on a host with `on_denial = "error"`."""


class TransportError(LogitgateError):
    """No complete response arrived."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
