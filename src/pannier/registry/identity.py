"""The ed25519 key by which an Ollama registry knows this machine. Ollama shares the file."""

import base64
import contextlib
import hashlib
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from pannier.core.errors import PannierError


def key_path() -> Path:
    return Path.home() / ".ollama" / "id_ed25519"


def authorization(url: str) -> str:
    """The header that signs a GET of `url`."""
    key = _load_key(key_path())
    no_body = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
    signature = base64.b64encode(key.sign(f"GET,{url},{no_body}".encode()))
    return f"{_public(key).split()[1]}:{signature.decode()}"


def _load_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), password=None)
    except (FileNotFoundError, NotADirectoryError):
        return _make_key(path)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise PannierError(f"cannot use {path} ({error}); move it away to get a new key") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise PannierError(f"{path} is not an ed25519 key; move it away to get a new one")
    return key


def _make_key(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    # Any key may pull a public model, so a home that cannot keep this one is no obstacle.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(private)
        path.with_suffix(".pub").write_text(_public(key) + "\n")
    return key


def _public(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
