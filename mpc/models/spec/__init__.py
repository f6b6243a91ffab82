"""Plaintext model definitions, shared by both splits. This package imports no protocol."""
