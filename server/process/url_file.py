"""The server's local URL, and the file from which the image's health check reads it."""

import os
from pathlib import Path

from logitgate.gate.files import write_atomic
from logitgate.server.config import Config
from logitgate.server.errors import ConfigError

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def get_local_url(config: Config) -> str:
    """Return the URL at which a client on the same machine reaches the server."""
    address = _LOOPBACK_BY_WILDCARD.get(config.bind, config.bind)
    host = f"[{address}]" if ":" in address else address
    scheme = "https" if config.tls_cert_file else "http"
    return f"{scheme}://{host}:{config.port}"


def write_url_file(config: Config) -> None:
    """Write the local URL to $LOGITGATE_URL_FILE, if set. A headless node writes an empty file."""
    path = os.environ.get("LOGITGATE_URL_FILE")
    if not path:
        return
    url = "" if config.headless else get_local_url(config)
    try:
        write_atomic(Path(path), url.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write LOGITGATE_URL_FILE {path}: {error.strerror}") from error
