"""Fraction bits and bounds of the per-row arithmetic, chosen so that no value exceeds 2^62."""

COLUMN_BITS = 20  # Entries of X.
PRECISE_COLUMN_BITS = 36  # Entries of the copy of X that a small table stores for a precise pass.
COLUMN_LIMIT = 16  # On |x|.
COEFFICIENT_BITS = 26
LINEAR_BITS = COLUMN_BITS + COEFFICIENT_BITS  # X beta.
LINEAR_LIMIT = 2.0**16  # On |X beta|.
ROW_BITS = 22  # Residuals, weights and loss terms.
WEIGHTED_BITS = 18  # Entries of diag(w) X.

# No sum in Z64 spans more than GROUP_ROWS rows. The label party scales its rows so that a group's
# magnitude, which bounds its sum of weights and of |residuals|, starts at GROUP_ROWS or less. The
# solver rejects any point at which a magnitude exceeds MAGNITUDE_LIMIT.
GROUP_ROWS = 8192
MAGNITUDE_LIMIT = 2.0**15.5

# Rows in one round of messages: enough to spread its overhead, few enough to stay in cache.
CHUNK_ROWS = 4 * GROUP_ROWS
