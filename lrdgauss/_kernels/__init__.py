"""Kernels over many rows: each has a portable implementation, and may have tuned ones.

A function decorated with `@kernel` takes its arguments by position only.
"""
