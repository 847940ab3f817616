"""Ed25519 keys, signatures on receipts, and where a local server keeps its secrets."""

import base64
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from logitgate.gate.errors import ArtifactError
from logitgate.gate.files import write_atomic
from logitgate.gate.protocol import subjects
from logitgate.gate.protocol.hashing import encode_canonical

AUDIT_KEY_FILE = "audit.key"
KEY_LOCATION_HINT = "The server's start-up message says where that key is."
SIGNING_KEY_FILE = "receipts.pem"


def get_state_directory() -> Path:
    return Path(os.environ.get("LOGITGATE_STATE_DIR") or platformdirs.user_state_dir("logitgate"))


def create_key_pair(private_path: Path) -> Path:
    """Write a new private key, readable by its owner alone. Return the public key's path."""
    public_path = private_path.with_suffix(".pub")
    if private_path == public_path or private_path.exists() or public_path.exists():
        raise ArtifactError(
            f"{private_path} or {public_path} exists already. Choose a new name ending in .pem."
        )
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomic(private_path, pem, 0o600)
    write_atomic(public_path, encode_public_pem(key.public_key()).encode())
    return public_path


def load_private(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise ArtifactError(f"Cannot read a PEM private key from {path}: {error}") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise ArtifactError(f"{path} is not an Ed25519 key. Make one with `logitgate keygen`.")
    return key


def load_public(path: Path) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise ArtifactError(f"Cannot read a PEM public key from {path}: {error}") from error
    if not isinstance(key, Ed25519PublicKey):
        raise ArtifactError(f"{path} is not an Ed25519 key. Make one with `logitgate keygen`.")
    return key


def encode_public_pem(key: Ed25519PublicKey) -> str:
    public_format = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_bytes(serialization.Encoding.PEM, public_format).decode()


def get_key_id(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


def sign_message(message: bytes, key: Ed25519PrivateKey) -> str:
    return base64.b64encode(key.sign(message)).decode()


def verify_message(signature: str, message: bytes, key: Ed25519PublicKey) -> bool:
    try:
        raw = base64.b64decode(signature, validate=True)
        key.verify(raw, message)
    except (InvalidSignature, TypeError, ValueError):
        return False
    # Base64 has unused bits, so only the canonical encoding is accepted.
    return base64.b64encode(raw).decode() == signature


def sign_fields(receipt: Mapping[str, Any], key: Ed25519PrivateKey) -> str:
    return sign_message(_encode_signed_fields(receipt), key)


def is_signed_by(receipt: Mapping[str, Any], key: Ed25519PublicKey) -> bool:
    """Return whether the signature is valid, and each subject matches its signed hash."""
    try:
        is_valid = verify_message(receipt["signature"], _encode_signed_fields(receipt), key)
        return is_valid and subjects.has_valid_subjects(receipt)
    except (KeyError, OverflowError, TypeError, ValueError):
        return False


def compute_commitment(full: Mapping[str, Any]) -> str:
    """Return the full receipt's hash. Its random `salt` stops a caller from guessing its fields."""
    return hashlib.sha256(_encode_signed_fields(full)).hexdigest()


def _encode_signed_fields(receipt: Mapping[str, Any]) -> bytes:
    fields = subjects.replace_disclosures(receipt, {})
    fields.pop("signature", None)
    return encode_canonical(fields, receipt["version"])
