"""Surrogate covariances that supply derivatives where a factorization is not smooth."""
