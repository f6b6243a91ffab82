"""Classifiers for instances whose attributes are bags of values (after Xin, 2022)."""
