"""An anchor as a line of JSON, to be kept elsewhere, with an Ed25519 signature if it is wanted.

It names no key: a signature counts only against the one that its reader brings.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from refold.actors.audit.documents import VERSION, Count, Hash, read_document
from refold.events.errors import InvalidInput, MissingExtra, RefoldError
from refold.projections.arguments import check_type
from refold.store.anchors import Anchor

MAX_ANCHOR_BYTES = 65_536


class BadSignature(RefoldError):
    """The anchor was not signed with the key that its reader trusts."""


class _AnchorFile(Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: str
    version: int
    size: Count
    root: Hash
    signature: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{128}\Z")] | None = None


def _statement(anchor: Anchor) -> bytes:
    return f"refold-anchor {VERSION} {anchor.size} {anchor.root.hex()}".encode()


def load_key(pem: bytes, *, private: bool) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization as reading
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise MissingExtra("signing") from None
    try:
        key = (
            reading.load_pem_private_key(pem, None) if private else reading.load_pem_public_key(pem)
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        kind = "private key without a password" if private else "public key"
        raise InvalidInput(f"the key must be an Ed25519 {kind}, in PEM form")
    return key


def write_anchor(anchor: Anchor, private_key: Any = None) -> str:
    signature = None if private_key is None else private_key.sign(_statement(anchor)).hex()
    file = _AnchorFile("refold-anchor", VERSION, anchor.size, anchor.root.hex(), signature)
    return msgspec.json.encode(file).decode()


def read_anchor(text: bytes | str | None, key: bytes | None = None) -> Anchor | None:
    """Given a public key, raises `BadSignature` unless the anchor was signed with its pair."""
    if text is None:
        if key is not None:
            raise InvalidInput("a key checks the signature of an anchor, so give the anchor too")
        return None
    check_type("anchor", text, str | bytes, "the text that `anchor` gave")
    if len(text) > MAX_ANCHOR_BYTES:
        raise InvalidInput(f"this is no anchor: it is over the limit of {MAX_ANCHOR_BYTES:,} bytes")
    file = read_document(text, _AnchorFile, "anchor")
    anchor = Anchor(file.size, bytes.fromhex(file.root))
    if key is not None:
        public_key = load_key(key, private=False)
        from cryptography.exceptions import InvalidSignature

        if file.signature is None:
            raise BadSignature("the anchor is not signed")
        try:
            public_key.verify(bytes.fromhex(file.signature), _statement(anchor))
        except InvalidSignature:
            raise BadSignature("the anchor was changed, or signed with another key") from None
    return anchor
