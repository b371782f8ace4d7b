"""Symbolic expressions, and the prover, evaluator and printers that operate on them."""
