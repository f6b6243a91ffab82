"""GLMs and expectiles across sites that hold the same columns for different rows."""
