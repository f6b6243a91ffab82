"""Enforcement of a data owner's policy."""
