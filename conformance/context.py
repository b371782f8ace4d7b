"""The parameters of one test run, with methods that draw inputs and compare results."""

import dataclasses

import numpy as np

from . import accuracy
from .exact import evaluate_exact, to_floats


@dataclasses.dataclass
class ConformanceContext:
    backend: object
    dtype: str
    kind: str
    """The variant under test: by default, one of the covariances in `cases.ALL_KINDS`."""
    dim: int
    rank: int
    severity: float
    """From 0 for well-conditioned inputs to 1 for the worst that `MIN_RELATIVE_VARIANCE` allows."""
    scale_decades: int
    """Each column scale lies within this many powers of ten of 1."""
    seed: tuple
    code_path: str = "small"

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        if self.code_path == "surrogate":
            # The surrogate loses accuracy by subtracting covariances.
            self.severity = 0.0

    def make_well_conditioned(self):
        """Return a context with severity 0, for tests where condition numbers would multiply."""
        return dataclasses.replace(self, severity=0.0, seed=(*self.seed, self.rng.integers(2**32)))

    def get_min_variance(self, form):
        """The smallest relative variance, for a covariance given as a "root" or as a "square"."""
        return accuracy.MIN_RELATIVE_VARIANCE[self.dtype][form] ** self.severity

    def draw_column_scale(self, size):
        return 10 ** self.rng.uniform(-self.scale_decades, self.scale_decades, size)

    def draw_normal(self, *shape):
        return self.rng.standard_normal(shape)

    def draw_near_one(self, *shape):
        return self.rng.uniform(0.5, 2, shape)

    def round_to_dtype(self, values):
        """Round `values` to `dtype`, so that the library and the derivation get equal inputs."""
        return to_floats(values).astype(self.dtype).astype(float)

    def to_backend(self, values):
        array = self.backend.array(values, self.dtype)
        return array.requires_grad_() if self.code_path == "surrogate" else array

    def to_numpy(self, array):
        values = self.backend.numpy(array)
        assert values.dtype == self.dtype
        return values.astype(float)

    def assert_close(self, array, expected, scale=None):
        self.assert_close_on_host(self.to_numpy(array), expected, scale)

    def assert_close_on_host(self, values, expected, scale=None):
        accuracy.assert_within_tolerance(values, expected, scale, self.dtype)

    def assert_log_close(self, array, expected, dim):
        self.assert_close(array, expected, accuracy.compute_log_scale(expected, dim))

    def assert_matrix_close(self, array, expected):
        self.assert_close(array, expected, accuracy.compute_matrix_scale(expected))

    def assert_moments_close(self, distribution, mean, cov):
        """Compare the mean and covariance. `mean` may have batch axes, which share `cov`."""
        cov = np.broadcast_to(cov, (*np.shape(mean), np.shape(mean)[-1]))
        self.assert_close(distribution.mean, mean, accuracy.compute_mean_scale(mean, cov))
        self.assert_matrix_close(distribution.cov(), cov)

    def assert_gaussian_close(self, gaussian, mean, cov):
        """Compare the moments and `logdet`, which detects errors in low-variance directions."""
        self.assert_moments_close(gaussian, mean, cov)
        logdet = evaluate_exact("normalising-constant", Sigma=cov)["logdet"]
        self.assert_log_close(gaussian.logdet(), np.full(np.shape(mean)[:-1], logdet), len(cov))

    def assert_mixture_close(self, mixture, expected):
        self.assert_close(mixture.weights, expected.w, scale=1)
        for component, expected_component in zip(
            mixture.components, expected.components, strict=True
        ):
            self.assert_moments_close(component, *expected_component)

    def assert_imputed_close(self, result, x, expected):
        """Compare one row of `impute`, on the host, with the moments of the missing values."""
        imputed, variance = result
        missing = np.isnan(x)
        assert (imputed[~missing] == x[~missing]).all()
        assert (variance[~missing] == 0).all()
        self.assert_close_on_host(
            imputed[missing], expected.mu, accuracy.compute_mean_scale(*expected)
        )
        self.assert_close_on_host(variance[missing], np.diagonal(expected.Sigma))
