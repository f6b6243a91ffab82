"""Readers that return the untyped cells of each file format."""
