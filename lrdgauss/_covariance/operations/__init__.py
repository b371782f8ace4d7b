"""Operations on covariances: linear-Gaussian updates, stacking, eigenpairs and rotation."""
