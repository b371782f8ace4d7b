"""A regular package, so that a `tests` that another project installs cannot hide this one."""
