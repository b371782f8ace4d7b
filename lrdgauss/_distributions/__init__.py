"""Gaussian and Student-t distributions, their mixtures, and the linear-Gaussian model."""
