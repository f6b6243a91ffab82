"""Conversion of a column's cells to numbers, dates, booleans or categories."""
