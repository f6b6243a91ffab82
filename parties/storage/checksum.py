"""Checksums of saved JSON objects. They detect accidental damage, and are not signatures."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


def compute_checksum(fields: Mapping[str, Any]) -> str:
    """Return the SHA-256 of `fields`, which is independent of whitespace and key order."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def dump_with_checksum(fields: Mapping[str, Any]) -> str:
    return json.dumps({**fields, "checksum": compute_checksum(fields)}, indent=1)


def pop_and_verify_checksum(fields: dict[str, Any]) -> bool:
    """Remove the key `checksum`, and return whether it matches the remaining fields."""
    stored_checksum = fields.pop("checksum", None)
    return bool(stored_checksum == compute_checksum(fields))
