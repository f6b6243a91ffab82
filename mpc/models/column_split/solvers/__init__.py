"""The column-split objective and its solvers."""
