"""The signing key and the audit key, which the first start generates unless configured."""

import secrets
from pathlib import Path

import filelock
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.files import write_atomic
from logitgate.gate.protocol import keys
from logitgate.server.config import Config
from logitgate.server.errors import ConfigError


def load_signing_key(config: Config) -> Ed25519PrivateKey:
    path = config.signing_key_file or config.state_dir / keys.SIGNING_KEY_FILE
    with _lock_key_files(config):
        if not config.signing_key_file and not path.exists():
            keys.create_key_pair(path)
    return keys.load_private(path)


def load_audit_key(config: Config) -> str:
    if config.audit_key:
        return config.audit_key.get_secret_value()
    path = config.audit_key_file or config.state_dir / keys.AUDIT_KEY_FILE
    with _lock_key_files(config):
        if not config.audit_key_file and not path.exists():
            write_atomic(path, f"{secrets.token_urlsafe(32)}\n".encode(), 0o600)
    return read_keys(path)[0]


def read_keys(path: Path, *, allow_empty: bool = False) -> list[str]:
    """Return the lines of `path` that are neither blank nor comments."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read keys from {path}: {error}") from error
    file_keys = [line for line in lines if line and not line.startswith("#")]
    if not file_keys and not allow_empty:
        raise ConfigError(f"{path} holds no key.")
    return file_keys


def _lock_key_files(config: Config) -> filelock.BaseFileLock:
    """Serialize key generation, so that servers that share `state_dir` get the same keys."""
    return filelock.FileLock(config.state_dir / "keys.lock")
