"""Renders the records in `data` as a text summary, an HTML page or a notebook cell."""
