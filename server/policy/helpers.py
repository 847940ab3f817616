"""Rule helpers for addresses, URLs and paths. They raise `ValueError` for an ambiguous value."""

import ipaddress
import posixpath
import re
from email.errors import MessageError
from email.headerregistry import Address
from urllib.parse import urlsplit

_MAX_ADDRESS_LENGTH = 254
# Without `%` and `!`, with which mail servers route to another domain, and `?`, which starts an
# encoded word.
_BARE_ADDRESS = re.compile(r"[\w#$&'*+/=^`{|}~.-]+@[a-zA-Z0-9.-]+", re.ASCII)
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?", re.ASCII)
_INVALID_URL_CHARACTER = re.compile(r"[\s\\\x00-\x1f\x7f]")


def get_email_domain(text: str) -> str:
    """Return the lower-case domain of `text`, which must be exactly one bare ASCII address."""
    error = ValueError("get_email_domain needs exactly one bare ASCII address")
    if len(text) > _MAX_ADDRESS_LENGTH or not _BARE_ADDRESS.fullmatch(text):
        raise error
    try:
        return Address(addr_spec=text).domain.lower()
    except (ValueError, IndexError, MessageError):
        raise error from None


def get_url_host(text: str) -> str:
    """Return the lower-case host of `text`, which must be one http or https URL."""
    if _INVALID_URL_CHARACTER.search(text):
        raise ValueError("get_url_host refuses a space, a backslash or a control character")
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("get_url_host needs an http or https URL")
    if not _AUTHORITY.fullmatch(url.netloc) or url.port == 0:
        raise ValueError("get_url_host needs an ASCII host, with no user name")
    host = url.hostname
    if ":" in host or _NUMERIC_LABEL.fullmatch(host.rpartition(".")[2]):
        # Clients read 0x7f.1 and 2130706433 as 127.0.0.1, so only one spelling is accepted.
        if str(ipaddress.ip_address(host)) != host:
            raise ValueError("get_url_host needs an IP address in its shortest form")
    elif not _HOST_NAME.fullmatch(host):
        raise ValueError("get_url_host refuses a host with an empty label")
    return host


def is_subpath(path: str, directory: str) -> bool:
    """Return whether the absolute POSIX `path` is `directory` or is under it, comparing text."""
    if not (path.startswith("/") and directory.startswith("/")):
        return False
    if "\\" in path:
        raise ValueError("is_subpath refuses a backslash, which Windows reads as a separator")
    directory_parts = _split_path(directory)
    return _split_path(path)[: len(directory_parts)] == directory_parts


def _split_path(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part]
