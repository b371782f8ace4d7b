"""Textbook dense formulas in NumPy and SciPy, against which every structure is checked."""

import dataclasses

import numpy as np
import scipy.special


def outer(left, right):
    return left[..., :, None] * right[..., None, :]


def take_submatrix(matrix, rows, columns):
    return matrix[..., rows, :][..., columns]


@dataclasses.dataclass
class ReferenceGaussian:
    """A batch of Gaussians, held as means and covariance matrices."""

    mean: np.ndarray
    cov: np.ndarray

    def __post_init__(self):
        batch_shape = np.broadcast_shapes(self.mean.shape[:-1], self.cov.shape[:-2])
        self.mean = np.broadcast_to(self.mean, batch_shape + self.mean.shape[-1:])
        self.cov = np.broadcast_to(self.cov, batch_shape + self.cov.shape[-2:])

    def solve(self, v):
        return np.linalg.solve(self.cov, v[..., None])[..., 0]

    def squared_distance(self, x):
        return np.vecdot(x - self.mean, self.solve(x - self.mean))

    def logpdf(self, x):
        return -(self.squared_distance(x) + np.linalg.slogdet(2 * np.pi * self.cov)[1]) / 2

    def marginal(self, keep):
        return ReferenceGaussian(self.mean[..., keep], take_submatrix(self.cov, keep, keep))

    def condition(self, given, values, keep):
        cross_cov = take_submatrix(self.cov, given, keep)
        gain = np.linalg.solve(take_submatrix(self.cov, given, given), cross_cov).mT
        mean = self.mean[..., keep] + np.matvec(gain, values - self.mean[..., given])
        return ReferenceGaussian(mean, take_submatrix(self.cov, keep, keep) - gain @ cross_cov)

    def affine(self, A, b):
        return ReferenceGaussian(np.matvec(A, self.mean) + b, A @ self.cov @ A.mT)

    def joint(self, A, noise):
        n_measurements, dim = A.shape[-2:]
        identity = np.broadcast_to(np.eye(dim), (*A.shape[:-2], dim, dim))
        signal = self.affine(np.concatenate([identity, A], axis=-2), 0)
        padded = noise.affine(np.eye(dim + n_measurements)[:, dim:], 0)
        return ReferenceGaussian(signal.mean + padded.mean, signal.cov + padded.cov)

    def kl_divergence(self, other):
        ratio = np.linalg.solve(other.cov, self.cov)
        covariance_term = np.linalg.trace(ratio) - ratio.shape[-1] - np.linalg.slogdet(ratio)[1]
        return (covariance_term + other.squared_distance(self.mean)) / 2


@dataclasses.dataclass
class ReferenceMixture:
    """A batch of mixtures. The last batch axis of `components` indexes the components."""

    log_weights: np.ndarray
    components: ReferenceGaussian

    @property
    def weights(self):
        log_weights = self.log_weights + np.zeros(self.components.mean.shape[:-1])
        return scipy.special.softmax(log_weights, axis=-1)

    @property
    def mean(self):
        return np.vecmat(self.weights, self.components.mean)

    @property
    def cov(self):
        mean_difference = self.components.mean - self.mean[..., None, :]
        return np.sum(
            self.weights[..., None, None]
            * (self.components.cov + outer(mean_difference, mean_difference)),
            -3,
        )

    def _compute_log_joint(self, x):
        return scipy.special.log_softmax(self.log_weights, axis=-1) + self.components.logpdf(
            x[..., None, :]
        )

    def logpdf(self, x):
        return scipy.special.logsumexp(self._compute_log_joint(x), axis=-1)

    def responsibilities(self, x):
        return scipy.special.softmax(self._compute_log_joint(x), axis=-1)

    def marginal(self, keep):
        return ReferenceMixture(self.log_weights, self.components.marginal(keep))

    def condition(self, given, values, keep):
        components = self.components.condition(given, values[..., None, :], keep)
        return ReferenceMixture(self.marginal(given)._compute_log_joint(values), components)

    def affine(self, A, b):
        return ReferenceMixture(
            self.log_weights, self.components.affine(A[..., None, :, :], b[..., None, :])
        )

    def joint(self, A, noise):
        noise = ReferenceGaussian(noise.mean[..., None, :], noise.cov[..., None, :, :])
        return ReferenceMixture(self.log_weights, self.components.joint(A[..., None, :, :], noise))


def get_variance(reference):
    return np.linalg.diagonal(reference.cov)


def evaluate_with_missing(reference, x, observed):
    """Return marginal log-densities, imputed `x` and its variances, looping over mask patterns."""
    batch_shape = np.broadcast_shapes(reference.mean.shape[:-1], x.shape[:-1], observed.shape[:-1])
    x, observed = (np.broadcast_to(a, batch_shape + a.shape[-1:]) for a in (x, observed))
    logpdf = np.zeros(batch_shape)
    imputed = x.copy()
    variance = np.zeros(x.shape)
    for pattern in np.unique(observed.reshape(-1, x.shape[-1]), axis=0):
        has_pattern = (observed == pattern).all(axis=-1)
        given = np.flatnonzero(pattern)
        keep = np.flatnonzero(~pattern)
        conditional = reference.condition(given, x[..., given], keep)
        logpdf = np.where(has_pattern, reference.marginal(given).logpdf(x[..., given]), logpdf)
        imputed[..., keep] = np.where(has_pattern[..., None], conditional.mean, imputed[..., keep])
        variance[..., keep] = np.where(
            has_pattern[..., None], get_variance(conditional), variance[..., keep]
        )
    return logpdf, imputed, variance
