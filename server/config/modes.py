"""The settings that screens, patterns and guards share."""

from typing import Annotated

from logitgate.gate.protocol.wire import Mode
from logitgate.server.config.removals import StrictnessOrder

EnforcementMode = Annotated[Mode, StrictnessOrder(("shadow", "enforce"))]


def check_mask_reads_all(action: str, reads: str) -> None:
    if action == "mask" and reads == "last":
        raise ValueError(
            'action = "mask" needs reads = "all", because the client sends a masked result '
            "again, unmasked, in its next request"
        )
