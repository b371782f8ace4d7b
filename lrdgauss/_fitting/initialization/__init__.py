"""Initial mixture parameters for EM, from partitions of a subsample."""
