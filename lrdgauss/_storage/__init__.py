"""Saving and loading, in a versioned file format."""

from .distributions import load, save

__all__ = ["load", "save"]
