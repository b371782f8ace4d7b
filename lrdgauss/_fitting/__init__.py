"""Fitting mixtures by EM. `fit.py` holds the pipeline, and `incremental.py` holds `partial_fit`."""
