"""GLMs and expectiles across parties that hold different columns of the same rows."""
