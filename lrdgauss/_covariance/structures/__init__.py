"""Covariance structures, each with its factorization and its formulas."""
