"""Oblivious transfer (OT) between two semi-honest roles."""
