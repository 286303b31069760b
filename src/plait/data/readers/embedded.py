"""Finds the pictures that a data file holds itself, as bytes or in base64, and notes where they lie."""

import hashlib


def digest_of(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]
