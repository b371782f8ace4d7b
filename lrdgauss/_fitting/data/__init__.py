"""Training data: in-memory and Dask datasets, their validation and their statistics."""
