"""Envelope encryption of the log's erasable data.

A data key encrypts values, and keys the hashes by which they are found. The database holds that
key only wrapped by the server's encryption key, which can therefore change without a rewrite.
"""

import base64
import hmac
import json
import logging
import os
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

from logitgate.gate.files import write_atomic
from logitgate.server.audit.database import IGNORE_CONFLICT, Database, insert_rows
from logitgate.server.auth.secrets import read_keys
from logitgate.server.config import Config
from logitgate.server.errors import ConfigError

ENCRYPTION_KEY_FILE = "encryption.key"
MIN_KEY_LENGTH = 32
_NONCE_SIZE = 12

log = logging.getLogger(__name__)


class DataCipher:
    """Encrypts JSON values and computes keyed hashes, with one data key."""

    def __init__(self, data_key: bytes) -> None:
        # GCM-SIV, because one key encrypts more values than GCM allows with random nonces.
        self._aead = AESGCMSIV(_derive_key(data_key, "encryption"))
        self._hash_key = _derive_key(data_key, "hashing")

    def encrypt_json(self, value: object, row_id: str) -> bytes:
        """Return a ciphertext that decrypts only with the same `row_id`."""
        nonce = os.urandom(_NONCE_SIZE)
        return nonce + self._aead.encrypt(nonce, json.dumps(value).encode(), row_id.encode())

    def decrypt_json(self, ciphertext: bytes | None, row_id: str) -> Any:
        """Return the value, or None if `ciphertext` is None, altered, or from another data key."""
        if ciphertext is None:
            return None
        nonce, payload = ciphertext[:_NONCE_SIZE], ciphertext[_NONCE_SIZE:]
        try:
            return json.loads(self._aead.decrypt(nonce, payload, row_id.encode()))
        except (InvalidTag, ValueError):
            return None

    def hash_value(self, purpose: str, value: str) -> str:
        """Return a keyed hash of `value`. Hashes of one value for two purposes are unrelated."""
        message = f"{purpose}\n{value}".encode(errors="surrogatepass")
        return hmac.digest(self._hash_key, message, "sha256")[:16].hex()

    def hash_subject(self, subject: str) -> str:
        return self.hash_value("subject", subject)


def open_cipher(db: Database, config: Config, signing_key: Ed25519PrivateKey) -> DataCipher:
    """Unwrap or create the log's data key, and wrap it with the current encryption key.

    It runs in the transaction of `upgrade_schema`, which excludes other replicas' starts.
    """
    encryption_keys = [key.encode() for key in _load_encryption_keys(config, signing_key)]
    wrapper = MultiFernet(
        Fernet(base64.urlsafe_b64encode(_derive_key(key, "wrapping"))) for key in encryption_keys
    )
    rows = db.execute("SELECT key_id, wrapped FROM data_keys ORDER BY key_id")
    for key_id, wrapped in rows:
        with suppress(InvalidToken):
            data_key = wrapper.decrypt(wrapped)
            rewrapped = wrapper.encrypt(data_key).decode()
            db.execute("UPDATE data_keys SET wrapped = ? WHERE key_id = ?", [rewrapped, key_id])
            return DataCipher(data_key)
    if rows:
        _report_missing_key(db, config)
    # Derived, so that `log copy` can merge two logs that were created with one encryption key.
    data_key = _derive_key(encryption_keys[0], "data")
    row = [_derive_key(data_key, "id")[:8].hex(), wrapper.encrypt(data_key).decode()]
    insert_rows(db, "data_keys", [row], IGNORE_CONFLICT)
    return DataCipher(data_key)


def read_encryption_keys(config: Config) -> list[str]:
    """Return the keys in `encryption_key_file`, or `[]` if it is not set."""
    if not config.encryption_key_file:
        return []
    encryption_keys = read_keys(config.encryption_key_file)
    if min(map(len, encryption_keys)) < MIN_KEY_LENGTH:
        raise ConfigError(
            f"encryption_key_file {config.encryption_key_file} has a key of fewer than "
            f"{MIN_KEY_LENGTH} characters. Generate one with `openssl rand -base64 32`."
        )
    return encryption_keys


def _load_encryption_keys(config: Config, signing_key: Ed25519PrivateKey) -> list[str]:
    """Return the current encryption key, followed by those that may have been current before."""
    configured_keys = read_encryption_keys(config)
    # Replicas share the signing key, so they agree on this default. The file outlasts its change.
    default_key = _derive_key(signing_key.private_bytes_raw(), "default encryption key").hex()
    path = config.state_dir / ENCRYPTION_KEY_FILE
    if not configured_keys and not path.exists():
        write_atomic(path, f"{default_key}\n".encode(), 0o600)
    stored_keys = read_keys(path) if path.exists() else []
    return [*configured_keys, *stored_keys, default_key]


def _report_missing_key(db: Database, config: Config) -> None:
    """Raise, unless the server generates its own keys and no limit's count would be reset."""
    message = (
        f"{db.name} is encrypted with another key. Add that key to encryption_key_file. It is in "
        f"{ENCRYPTION_KEY_FILE} in the state_dir of a server that used this log."
    )
    has_counts = db.execute("SELECT 1 FROM counted_calls LIMIT 1")
    if config.encryption_key_file or config.signing_key_file or has_counts:
        raise ConfigError(
            f"{message} If it is lost, run `DELETE FROM data_keys`, which gives up the retained "
            "text, subjects, approvals and limit counts."
        )
    log.error(f"{message} Without it, earlier retained text and subjects cannot be read.")


def _derive_key(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, f"logitgate {purpose}".encode(), "sha256")
