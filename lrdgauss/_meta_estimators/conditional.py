"""Conditioning a joint mixture over inputs and targets on inputs that may have missing values.

The inputs are the leading coordinates of the mixture, and the targets are the remaining ones.
"""

import math

import numpy as np

from .._backend.arrays import DType, from_host, get_device, get_namespace
from .._backend.autodiff import Array
from .._backend.host_transfer import read_all_finite
from .._covariance.operations.weighted_sum import compute_weighted_sum
from .._distributions.mixture import Mixture


def condition_on_inputs(joint: Mixture, x: Array, dtype: DType) -> Mixture:
    """Compute the batch of target distributions given the inputs `x` (n_samples, n_inputs).

    The result has `dtype`. The test of `x` for missing values synchronizes the device.

    Derivation: mixture-conditional.
    """
    input_indices, target_indices = np.split(np.arange(joint.dim), [x.shape[1]])
    if read_all_finite(x):
        return joint._condition(input_indices, x, target_indices, dtype)
    return joint._condition_with_missing(x, target_indices, dtype)


def predict_moments(
    joint: Mixture, return_std: bool, _input_marginal: Mixture, x: Array, observed: Array = None
) -> Array:
    """Compute the conditional means of the targets given the inputs `x` (n_samples, n_inputs).

    The result is (n_samples, n_targets). With `return_std`, the standard deviations follow in
    n_targets more columns. `_input_marginal` is unused: `score_block` passes it to every scorer.
    """
    xp = get_namespace(x)
    n_samples, n_inputs = x.shape
    if observed is not None:
        # Imputing the targets shares one factorization among the samples of each pattern.
        target_shape = (n_samples, joint.dim - n_inputs)
        missing_targets = xp.full(target_shape, math.nan, dtype=x.dtype, device=get_device(x))
        joint_rows = xp.concat([x, missing_targets], axis=1)
        moments = joint._impute(joint_rows, ~xp.isnan(joint_rows))
        mean, variance = (moment[:, n_inputs:] for moment in moments)
    else:
        conditional = condition_on_inputs(joint, x, x.dtype)
        mean = conditional.mean
        variance = conditional.variance if return_std else None
    return xp.concat([mean, xp.sqrt(variance)], axis=1) if return_std else mean


def add_target_noise(joint: Mixture, variance: Array) -> Mixture:
    """Return `joint` with independent noise added to the targets of every component.

    `variance` (n_targets,) is the variance of the noise, on the host.
    """
    if not variance.any():
        return joint
    covariance = joint._parameters.covariance
    padded_variance = np.concatenate([np.zeros(joint.dim - variance.size), variance])
    noise = from_host(padded_variance, covariance.like, covariance.like.dtype)
    noisy_covariance = compute_weighted_sum([(1.0, covariance)], noise)
    return joint._with_parameters(joint._parameters._replace(covariance=noisy_covariance))
