"""Selection of the shrinkage, the rank and the number of components by cross-validation."""
