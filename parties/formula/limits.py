"""Size limits of a formula and of its model matrix."""

MAX_LENGTH = 20_000  # characters in a formula, an offset, weights or all filters
MAX_DEPTH = 100  # nested brackets, calls and operators
MAX_ORDER = 8  # factors in one interaction
MAX_PRODUCTS = 100_000  # terms multiplied out while expanding a formula
MAX_COLUMNS = 2_000  # model columns of one party
MAX_DEGREE = 20  # of a polynomial or spline
MAX_KNOTS = 100  # a spline's knots, or its df
