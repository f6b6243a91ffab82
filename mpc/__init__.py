"""Secure fitting algorithms. This package does no network, file or console I/O."""
