"""The design matrix X on shares, and its products."""
