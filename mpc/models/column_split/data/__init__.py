"""Conditioning and sharing of the parties' rows and columns."""
