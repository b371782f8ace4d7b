"""Conversion and validation of user input: arrays, feature names and indices."""
