"""Array primitives. This is the only layer that names NumPy, CuPy, torch or JAX."""
