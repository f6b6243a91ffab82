"""Principal components, then logistic regression on an optimal subsample of the rows."""
