"""Tests that compare the library with the exact values of the derivations.

A test names its operations and derivations with `covers`. Its `ConformanceContext` draws the
inputs and compares the results, with the tolerances in `accuracy.py`.
"""
