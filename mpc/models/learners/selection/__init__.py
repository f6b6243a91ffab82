"""Feature selection by local searches and a secure vote, and classifiers on the selection."""
