"""Secure aggregation over sites that hold different rows."""
