"""Covariance structures, each with the factorization that makes it fast and stable."""
