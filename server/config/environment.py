"""The `LOGITGATE_*` environment variables, which override the config file."""

import os
import re
from collections.abc import Sequence

_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")


def unset_service_link_variables() -> None:
    """For a Service named logitgate, Kubernetes sets LOGITGATE_PORT to an address."""
    for name in ("LOGITGATE_PORT", "VLLM_PORT"):
        if _SERVICE_LINK.fullmatch(os.environ.get(name, "")):
            del os.environ[name]


def find_source_variable(location: Sequence[int | str]) -> str | None:
    """Return the environment variable that set the value at pydantic's error `location`, if any."""
    # Pydantic inserts a host's kind after its name.
    parts = [*location[:2], *location[3:]] if location and location[0] == "hosts" else location
    full_name = f"LOGITGATE_{'__'.join(map(str, parts))}__".upper()
    candidates = [
        name
        for name, value in os.environ.items()
        if value and full_name.startswith(f"{name.upper()}__")
    ]
    return max(candidates, key=len, default=None)
