"""Row-split methods other than regressions: subsampling, bag classifiers and feature selection."""
