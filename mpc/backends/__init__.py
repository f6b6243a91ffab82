"""Array kernels on unsigned integers: matrix products and 128-bit arithmetic."""
