"""Parsing of formulas and expressions into allow-listed syntax trees."""
