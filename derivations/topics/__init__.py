"""The derivations by topic. Each topic is a module with a docstring and a list ``DERIVATIONS``."""
