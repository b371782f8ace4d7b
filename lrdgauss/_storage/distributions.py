"""Saving and loading distributions as versioned NumPy archives."""

import math
import os
from typing import Any

import numpy as np

from .._backend.arrays import broadcast_shapes
from .._backend.autodiff import Array
from .._backend.host_transfer import to_host
from .._backend.validation.arrays import check_finite, check_shape
from .._covariance.base import Covariance, check_dense_size
from .._covariance.density_generators import StudentDensityGenerator
from .._covariance.structures.dense import DenseCovariance
from .._covariance.structures.semidefinite import (
    DenseSemidefiniteCovariance,
    SemidefiniteCovariance,
)
from .._covariance.structures.spiked import SpikedCovariance
from .._distributions.base import Distribution
from .._distributions.gaussian import Gaussian
from .._distributions.mixture import Mixture
from .._distributions.normals import LRDMvNormal, MvNormal
from .._distributions.student_t import StudentT
from .._distributions.weights import MixtureWeights
from .archive import read_archive, write_archive
from .names import encode_names, pop_names

FORMAT_NAME = "lrdgauss"
FORMAT_VERSION = 3

# The values that this release can load. A version 1 file lacks these entries and implies the first.
_SUPPORTED_VALUES = {"family": ("gaussian", "student-t"), "support": ("full", "any")}
_VERSION_1_DEFAULTS = {name: values[0] for name, values in _SUPPORTED_VALUES.items()}
# The names of each structure's arrays in a file, in the order of its pytree leaves.
_ARRAY_NAMES = {
    "dense": ["lower"],
    "low-rank": ["factor", "diag"],
    "spiked": ["basis", "scale", "lower"],
}
_SEMIDEFINITE_ARRAY_NAMES = ["factor", "diag", "resolution"]
_STRUCTURE_NAMES = {MvNormal: "dense", LRDMvNormal: "low-rank", Gaussian: "spiked"}


def save(distribution: Gaussian | StudentT | Mixture, path: str | os.PathLike[str]) -> None:
    """Write a distribution of any backend to exactly `path`, as a NumPy archive without pickle.

    Parameters
    ----------
    distribution : Gaussian, StudentT or Mixture
    path : str or path-like
        An existing file is replaced atomically, so a failure leaves it unchanged. A pipe or a
        device is written to directly.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.npz")
    ...     lg.save(lg.MvNormal([0, 0], np.eye(2)), path)
    ...     lg.load(path)
    MvNormal(dim=2, dtype=float64)
    """
    if not isinstance(distribution, Distribution):
        raise TypeError(
            "distribution must be a Gaussian, StudentT or Mixture, "
            f"got {type(distribution).__name__}; for an estimator, save its mixture_"
        )
    fields = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        **_VERSION_1_DEFAULTS,
        **_serialize_distribution(distribution),
    }
    write_archive(path, fields)


def _serialize_distribution(distribution: Gaussian | StudentT | Mixture) -> dict[str, Any]:
    """Return the archive entries of `distribution`, with its arrays copied to the host."""
    fields: dict[str, Any] = {}
    # Unwrap any Mixture, and then any StudentT, to reach the Gaussian.
    gaussian = distribution
    if isinstance(gaussian, Mixture):
        fields["log_weights"] = to_host(gaussian._weights.get_detached_log_weights())
        gaussian = gaussian._components
    if isinstance(gaussian, StudentT):
        fields["family"] = "student-t"
        fields["df"] = to_host(gaussian._df)
        fields["row_scale"] = to_host(gaussian._scale)
        gaussian = gaussian._gaussian
    structure = next(name for cls, name in _STRUCTURE_NAMES.items() if isinstance(gaussian, cls))
    if gaussian._is_singular_allowed:
        fields["support"] = "any"
        array_names = _SEMIDEFINITE_ARRAY_NAMES
    else:
        fields["support"] = "full"
        array_names = _ARRAY_NAMES[structure]
    fields["mean"] = to_host(gaussian._mean)
    leaves = gaussian._stored_covariance.structure._get_leaves()
    fields |= {name: to_host(leaf) for name, leaf in zip(array_names, leaves, strict=True)}
    fields["structure"] = structure
    return fields | encode_names(distribution.names)


def load(
    path: str | os.PathLike[str], backend: Any = None, *, device: Any = None, dtype: Any = None
) -> Gaussian | StudentT | Mixture:
    """Read a distribution that `save` wrote in this or any earlier release.

    Parameters
    ----------
    path : str or path-like
    backend, device, dtype : optional
        As in `Distribution.to`. By default the result is on NumPy, in its saved dtype.

    Raises
    ------
    ValueError
        If the file is damaged, is not an lrdgauss file, or needs a newer release.
    """
    fields = read_archive(path)
    if str(fields.pop("format", None)) != FORMAT_NAME:
        raise ValueError(f"{path} is not an lrdgauss file")
    version = str(fields.pop("version", None))
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is damaged: its format version is {version}")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that "
            "this release reads; upgrade lrdgauss"
        )
    if int(version) == 1:
        fields = _VERSION_1_DEFAULTS | fields
    for name, supported_values in _SUPPORTED_VALUES.items():
        if name in fields and str(fields[name]) not in supported_values:
            raise ValueError(
                f"{path} holds a distribution of {name} {str(fields[name])!r}, which this "
                "release cannot build; upgrade lrdgauss"
            )
    try:
        distribution = _deserialize_distribution(fields)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    return distribution.to(backend, device=device, dtype=dtype)


def _deserialize_distribution(fields: dict[str, Array]) -> Gaussian | StudentT | Mixture:
    """Validate the archive entries `fields`, which are consumed, and build their distribution."""
    is_student_t = str(fields.pop("family")) == "student-t"
    is_semidefinite = str(fields.pop("support")) == "any"
    structure = str(fields.pop("structure"))
    names = pop_names(fields)
    for name, array in fields.items():
        if array.dtype.kind != "f":
            raise TypeError(f"{name} must hold floating-point numbers, got dtype {array.dtype}")
    mean = fields.pop("mean")
    log_weights = fields.pop("log_weights", None)
    array_names = _ARRAY_NAMES["low-rank" if is_semidefinite else structure]
    covariance_arrays = [fields.pop(name) for name in array_names]
    resolution = fields.pop("resolution") if is_semidefinite else None
    df = fields.pop("df") if is_student_t else None
    row_scale = fields.pop("row_scale") if is_student_t else None
    if fields:
        raise ValueError(f"unknown entries {sorted(fields)}")

    check_shape(array_names[0], covariance_arrays[0], "dim", "rank")
    dim = covariance_arrays[0].shape[-2]
    check_shape("mean", mean, dim)
    check_finite(mean=mean)
    batch_arrays = [
        array for array in (df, row_scale, resolution, log_weights) if array is not None
    ]
    _check_broadcast_size(mean, batch_arrays, covariance_arrays)
    if names is not None and len(names) != mean.shape[-1]:
        raise ValueError(f"names must have length {mean.shape[-1]}, got {len(names)}")

    if is_semidefinite:
        factor, diag = covariance_arrays
        covariance = _build_semidefinite(structure, factor, diag, resolution)
    else:
        covariance = _build_covariance(structure, covariance_arrays)
    gaussian = Gaussian._from_params(mean, covariance)
    components = _build_student_t(gaussian, df, row_scale) if is_student_t else gaussian
    if log_weights is None:
        return components._with_names(names)
    # This constructor runs only to validate the weights. It cannot build the result, because
    # `log_weights` hold more digits than their exponentials, and it rejects singular components.
    placeholder_components = MvNormal(np.zeros((*components.batch_shape, 1)), [[1]])
    Mixture(np.exp(log_weights), placeholder_components)
    return Mixture._from_fields(MixtureWeights(log_weights), components)._with_names(names)


def _check_broadcast_size(
    mean: Array, batch_arrays: list[Array], covariance_arrays: list[Array]
) -> None:
    """Reject small arrays whose shapes would broadcast, or be factorized, into huge ones.

    `batch_arrays` have only batch axes. `covariance_arrays` are a (..., dim, rank) matrix,
    followed by any vector and then any further matrix, as in `_ARRAY_NAMES`.
    """
    matrix = covariance_arrays[0]
    dim, rank = matrix.shape[-2:]
    covariance_batch_shapes = [
        array.shape[:-core_ndim]
        for array, core_ndim in zip(covariance_arrays, (2, 1, 2), strict=False)
    ]
    covariance_batch_shape = broadcast_shapes(*covariance_batch_shapes)
    batch_shape = broadcast_shapes(
        covariance_batch_shape, mean.shape[:-1], *(array.shape for array in batch_arrays)
    )
    factorization_shape = (*covariance_batch_shape, max(dim, rank), max(rank, 1))
    if math.prod(factorization_shape) > max(array.size for array in covariance_arrays):
        check_dense_size(factorization_shape)
    if max(1, math.prod(batch_shape)) * dim > mean.size:
        check_dense_size((*(max(1, length) for length in batch_shape), dim))


def _build_student_t(gaussian: Gaussian, df: Array, row_scale: Array) -> StudentT:
    """Validate `df` and `row_scale`, and build the Student-t over `gaussian`."""
    is_valid = np.isfinite(row_scale) & (row_scale > 0)
    if not is_valid.all():
        raise ValueError(f"row_scale must be positive and finite, got {row_scale[~is_valid][0]}")
    validated_df = StudentT(gaussian, df)._df
    density_generator = StudentDensityGenerator(validated_df, row_scale.astype(float))
    return StudentT._from_params(gaussian, density_generator)


def _build_semidefinite(
    structure: str, factor: Array, diag: Array, resolution: Array
) -> Covariance:
    """Build a covariance that may be singular, with the validation of the public constructor."""
    zero_mean = np.zeros(factor.shape[-2])
    validated = LRDMvNormal(zero_mean, factor, diag, allow_singular=True)._low_rank_covariance
    is_valid = (resolution > 0) & (resolution < 1)
    if not is_valid.all():
        raise ValueError(f"resolution must lie between 0 and 1, got {resolution[~is_valid][0]}")
    classes = {"dense": DenseSemidefiniteCovariance, "low-rank": SemidefiniteCovariance}
    return classes[structure](validated.factor, validated.diag, resolution.astype(float))


def _build_covariance(structure: str, arrays: list[Array]) -> Covariance:
    """Build a positive definite covariance, with the validation of the public constructors.

    `arrays` are in the order of `_ARRAY_NAMES[structure]`.
    """
    zero_mean = np.zeros(arrays[0].shape[-2])
    if structure == "dense":
        [lower] = arrays
        return MvNormal.from_cholesky(zero_mean, lower)._stored_covariance
    if structure == "low-rank":
        factor, diag = arrays
        return LRDMvNormal(zero_mean, factor, diag)._stored_covariance
    basis, scale, lower = arrays
    core = _build_covariance("dense", [lower])
    assert isinstance(core, DenseCovariance)
    check_shape("basis", basis, scale.shape[-1], core.dim)
    check_finite(basis=basis, scale=scale)
    return SpikedCovariance(basis, scale, core)
