"""The base class of all distributions: the public methods and their argument validation."""

import abc
import math
from collections.abc import Mapping
from typing import Any, Self

from .._backend.arrays import (
    DType,
    Shape,
    broadcast_batch,
    broadcast_shapes,
    cast,
    get_backend_name,
    get_device,
    get_namespace,
    has_same_type,
    ignore_float_errors,
    upcast,
    zeros,
)
from .._backend.autodiff import Array, is_immutable
from .._backend.devices import DeviceTarget, backend_context
from .._backend.host_transfer import read_any, to_host
from .._backend.pytree import PyTree, with_backend_context
from .._backend.random import RandomGenerator
from .._backend.validation.alignment import (
    Labels,
    align_arguments,
    align_last_axis,
    get_axis_labels,
    stack_columns,
)
from .._backend.validation.arrays import (
    as_bool,
    as_float_arrays,
    as_integer,
    as_lossless_float,
    as_mask,
    check_broadcastable,
    check_finite,
    check_not_infinite,
    check_shape,
)
from .._backend.validation.feature_names import (
    FeatureNames,
    format_items,
    has_common_label,
    has_strings,
    select_names,
)
from .._backend.validation.indices import as_indices, as_keep_indices
from .quantiles import UnivariateMarginals


class Distribution[Family: PyTree](PyTree, abc.ABC):
    """A batch of distributions over vectors of length `dim`.

    Rows are samples: `x` has shape `(..., dim)`, and its leading axes broadcast against
    `batch_shape`. Distributions are immutable. Results keep the backend, device and floating
    dtype of their inputs. Costs below are per sample, with `rank` equal to `dim` for a dense
    covariance.

    Labeled arguments are aligned with `names`, and unlabeled ones are matched by position.
    Results are arrays, in the order of `names`.
    """

    @property
    @abc.abstractmethod
    def _like(self) -> Array:
        """An array of shape (..., dim) that has this distribution's dtype and device."""

    @property
    def dim(self) -> int:
        """The number of coordinates of one sample."""
        return int(self._like.shape[-1])

    @property
    def names(self) -> tuple[Any, ...] | None:
        """The name of each coordinate, from the labels of parameters or data, or None.

        Names may be strings, integers, dates or any other pandas labels except a default range.

        Examples
        --------
        >>> lg.MvNormal({"rain": 0, "wind": 0}, [[2, 1], [1, 2]]).names
        ('rain', 'wind')
        """
        return self._names

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape:
        """The shape of the batch; `()` for a single distribution."""

    @property
    @abc.abstractmethod
    def mean(self) -> Array:
        """E[x], of shape `(*batch_shape, dim)`."""

    @property
    @abc.abstractmethod
    def variance(self) -> Array:
        """The variance of each coordinate, of shape `(*batch_shape, dim)`."""

    @abc.abstractmethod
    def cov(self) -> Array:
        """The covariance matrix, of shape `(*batch_shape, dim, dim)`.

        A low-rank distribution raises `ValueError` if the result would exceed 2²⁸ entries.
        """

    @with_backend_context
    def second_moment(self) -> Array:
        """E[x xᵀ] = Σ + μ μᵀ, with the shape and size limit of `cov`."""
        # Derivation: moments.
        mean = self.mean
        return self.cov() + mean[..., :, None] * mean[..., None, :]

    @with_backend_context
    @ignore_float_errors()
    def logpdf(self, x: Any, observed: Any = None) -> Array:
        """The log-density; for a Gaussian, −½[(x − μ)ᵀΣ⁻¹(x − μ) + log det 2πΣ].

        Costs O(dim × rank) per sample, plus O(dim × rank²) per distinct pattern in `observed`.

        Parameters
        ----------
        x : (..., dim)
            Samples. NaN gives NaN for its row only, unless `observed` masks it.
        observed : (..., dim) of bool, optional
            Score each row by the marginal density of its coordinates that are true here.

        Returns
        -------
        logpdf : (...)
            With the broadcast shape of `x.shape[:-1]` and `batch_shape`.

        Examples
        --------
        >>> g = lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
        >>> g.logpdf([[1, 2, 0], [0, 0, 0]]).round(3)
        array([-4.444, -3.73 ])
        >>> g.logpdf([1, np.nan, 0], observed=[True, False, True]).round(3)
        np.float64(-2.721)
        """
        if observed is None:
            x, dtype = self._check_samples("x", x)
        else:
            x, observed, dtype = self._check_masked_samples(x, observed)
        return cast(self._logpdf(x, observed), dtype)

    @with_backend_context
    def pdf(self, x: Any, observed: Any = None) -> Array:
        """The density, exp(`logpdf`). It underflows in high dimensions, where `logpdf` does not."""
        logpdf = self.logpdf(x, observed)
        return get_namespace(logpdf).exp(logpdf)

    @with_backend_context
    def sample(self, shape: int | Shape = (), rng: Any = None, out: Array = None) -> Array:
        """Draw independent samples μ + R ε, where R Rᵀ = Σ, in O(dim × rank) each.

        Parameters
        ----------
        shape : int or tuple of int
            The number or shape of the samples. By default one, or as many as `out` holds.
        rng : generator, JAX key or int, optional
            The backend's random generator, or a seed. By default, the backend's global
            generator, or fresh entropy on JAX, which has none.
        out : array, optional
            The array to write the samples to. Temporary memory is then limited to one block.

        Returns
        -------
        samples : (*shape, *batch_shape, dim)
            `out`, if it was given.

        Examples
        --------
        >>> lg.MvNormal([0, 0], [[2, 1], [1, 2]]).sample(5, rng=0).shape
        (5, 2)
        """
        shape = _as_shape(shape)
        if out is not None:
            shape = self._check_out(out, shape)
        return self._sample(shape, RandomGenerator(rng, self._like), out)

    @with_backend_context
    def marginal(self, keep: Any) -> Family:
        """The distribution of the coordinates `keep`, in that order, which may be a reordering.

        `keep` may be a list, slice, range, mask or array of indices or names; negative entries
        count from the end. Low rank stays low rank, at O(len(keep) × rank).

        Examples
        --------
        >>> lg.MvNormal([1, 2, 3], np.eye(3)).marginal([2, 0]).mean
        array([3., 1.])
        """
        keep = as_keep_indices(keep, self.dim, self._names)
        return self._marginal(keep)._with_names(select_names(self._names, keep))

    @with_backend_context
    @ignore_float_errors()
    def condition(self, given: Any, values: Any = None, keep: Any = None) -> Family:
        """The distribution of the coordinates `keep` when those in `given` take `values`.

        For a Gaussian the mean is μ₂ + Σ₂₁Σ₁₁⁻¹(v − μ₁) and the covariance Σ₂₂ − Σ₂₁Σ₁₁⁻¹Σ₁₂.
        A mixture also reweights its components. All rows of `values` share one factorization,
        which costs O(dim × rank²). Low rank stays low rank.

        Parameters
        ----------
        given : indices, as in `marginal`
            Or, without `values`, a mapping, series or frame from coordinates to their values.
        values : (..., len(given))
            Leading axes become batch axes of the result.
        keep : indices, optional
            By default all other coordinates, in ascending order.

        Examples
        --------
        >>> g = lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
        >>> g.condition([2, 0], [[0, 3], [3, 3]]).mean.round(3)
        array([[2.],
               [4.]])
        """
        names = self._names
        if values is None:
            given, values = _split_labels_and_values(given, names)
        elif isinstance(given, Mapping):
            raise TypeError(
                "values must be omitted when given is a mapping, got values of type "
                f"{type(values).__name__}; pass keep by keyword"
            )
        given = as_indices("given", given, self.dim, names)
        if names:
            _check_value_labels(get_axis_labels(values), names, given)
        keep = as_keep_indices(keep, self.dim, names, given)
        values, dtype = self._check_vectors(
            "values", values, given.size, select_names(names, given)
        )
        return self._condition(given, values, keep, dtype)._with_names(select_names(names, keep))

    @with_backend_context
    @ignore_float_errors()
    def impute(self, x: Any) -> tuple[Array, Array]:
        """Fill each NaN with its conditional mean given the rest of its row.

        Costs O(dim × rank²) per distinct pattern of missing values, and O(dim × rank) per sample.

        Returns
        -------
        imputed : (..., dim)
            Observed entries are returned unchanged.
        variance : (..., dim)
            The conditional variance of each missing value, and 0 for an observed entry.

        Examples
        --------
        >>> g = lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
        >>> [array.round(3) for array in g.impute([1, np.nan, 0])]
        [array([1.   , 0.667, 0.   ]), array([0.   , 2.333, 0.   ])]
        """
        x, dtype = self._check_samples_with_missing("x", x)
        xp = get_namespace(x)
        missing = xp.isnan(x)
        mean, variance = (cast(moment, dtype) for moment in self._impute(x, ~missing))
        return xp.where(missing, mean, cast(x, dtype)), xp.where(missing, variance, 0.0)

    @with_backend_context
    @ignore_float_errors()
    def sample_missing(self, x: Any, shape: int | Shape = (), rng: Any = None) -> Array:
        """Copies of `x` in which each row's NaN are drawn jointly, given the rest of that row.

        Each copy costs about as much as `impute`. `shape` and `rng` are as for `sample`.

        Returns
        -------
        imputations : (*shape, ..., dim)
            Observed entries are returned unchanged.

        Examples
        --------
        >>> g = lg.LRDMvNormal([0, 0, 0], [[1], [2], [1]], [1, 1, 1])
        >>> g.sample_missing([[1, np.nan, 0], [np.nan, np.nan, 3]], 5, rng=0).shape
        (5, 2, 3)
        """
        x, dtype = self._check_samples_with_missing("x", x)
        shape = _as_shape(shape)
        xp = get_namespace(x)
        leading_shape = broadcast_shapes(x.shape[:-1], self.batch_shape)
        # The copies of a row are adjacent, so that they share the factorization of its pattern.
        copy_axis = len(leading_shape) - len(self.batch_shape)
        copies_shape = (*leading_shape[:copy_axis], math.prod(shape), *leading_shape[copy_axis:])
        x = xp.expand_dims(broadcast_batch(x, leading_shape, 1), axis=copy_axis)
        x = broadcast_batch(x, copies_shape, 1)
        observed = x == x
        samples = self._sample_missing(x, observed, RandomGenerator(rng, self._like))
        imputations = xp.where(observed, cast(x, dtype), cast(samples, dtype))
        # Move `copy_axis` to the front. torch's vmap does not support moveaxis.
        axes = (copy_axis, *range(copy_axis), *range(copy_axis + 1, x.ndim))
        return xp.reshape(xp.permute_dims(imputations, axes), (*shape, *leading_shape, self.dim))

    @with_backend_context
    @ignore_float_errors()
    def affine(self, A: Any, b: Any = None, *, allow_singular: bool = False) -> Family:
        """The distribution of A x + b: mean Aμ + b and dense covariance AΣAᵀ.

        Parameters
        ----------
        A : (..., m, dim) or (dim,)
            One linear combination per row, such as a portfolio. A vector is one row. The labels
            of the rows become the result's `names`.
        b : (..., m), optional
            The offset, zero by default.
        allow_singular : bool
            Whether the rows may be linearly dependent. They always may if this distribution was
            itself built with that option.

        Examples
        --------
        >>> lg.MvNormal([0, 0], [[5, 5], [5, 9]]).affine([0.5, 0.5]).variance.round(3)
        array([6.])
        """
        axis_labels: dict[str, Labels] = {"d": self._names}
        A, b = align_arguments(axis_labels, A=(A, "md"), b=(b, "m"))
        output_names = FeatureNames.from_labels("A", axis_labels.get("m"))
        A, matrix_dtype = as_lossless_float("A", A, self._like)
        A = A[None, :] if A.ndim == 1 else A
        check_shape("A", A, "m", self.dim)
        output_dim = A.shape[-2]
        allow_singular = as_bool("allow_singular", allow_singular) or self._is_singular_allowed
        if not output_dim or (output_dim > self.dim and not allow_singular):
            raise ValueError(
                f"A must have 1 to {self.dim} rows, as more make the covariance singular and "
                f"need allow_singular=True; got shape {tuple(A.shape)}"
            )
        b = zeros((output_dim,), self._like) if b is None else b
        b, offset_dtype = self._check_vectors("b", b, output_dim, output_names)
        check_finite(self._names, A=A)
        check_broadcastable(A=A.shape[:-2], b=b.shape[:-1], distribution=self.batch_shape)
        dtype = offset_dtype if matrix_dtype == self._like.dtype else matrix_dtype
        return self._affine(upcast(A), upcast(b), dtype, allow_singular)._with_names(output_names)

    @with_backend_context
    @ignore_float_errors()
    def marginal_cdf(self, x: Any) -> Array:
        """P(Xᵢ ≤ xᵢ) for each coordinate separately: `(..., dim)` to `(..., dim)`.

        Small probabilities keep their relative accuracy until they underflow.

        Examples
        --------
        >>> lg.MvNormal([0, 10], [[1, 1], [1, 4]]).marginal_cdf([0, 12]).round(3)
        array([0.5  , 0.841])
        """
        x, dtype = self._check_samples("x", x)
        return cast(self._get_univariate_marginals().cdf(upcast(x)), dtype)

    @with_backend_context
    @ignore_float_errors()
    def quantile(self, p: Any) -> Array:
        """For each coordinate separately, the value that has probability `p` below it.

        Parameters
        ----------
        p : number or array
            From 0 to 1. It broadcasts against `(*batch_shape, dim)`, as the result of
            `marginal_cdf` does. For several levels of every coordinate, pass a column.

        Examples
        --------
        >>> returns = lg.MvNormal([0, 0], [[5, 5], [5, 9]])
        >>> returns.affine([0.5, 0.5]).quantile(0.01).round(3)  # the value at risk
        array([-5.698])
        >>> returns.quantile([[0.1], [0.5]]).round(3)
        array([[-2.866, -3.845],
               [ 0.   ,  0.   ]])
        """
        p, dtype = self._check_probabilities(p)
        is_upper_tail = p > 0.5
        tail_probability = get_namespace(p).where(is_upper_tail, 1 - p, p)
        sign = 1 - 2 * cast(is_upper_tail, p.dtype)
        return cast(self._get_univariate_marginals().quantile(tail_probability, sign), dtype)

    @with_backend_context
    @ignore_float_errors()
    def interval(self, p: Any) -> tuple[Array, Array]:
        """For each coordinate separately, the equal-tailed interval that has probability `p`.

        `p` is as for `quantile`.

        Examples
        --------
        >>> [bound.round(2) for bound in lg.MvNormal([0, 10], [[1, 1], [1, 4]]).interval(0.95)]
        [array([-1.96,  6.08]), array([ 1.96, 13.92])]
        """
        p, dtype = self._check_probabilities(p)
        marginals = self._get_univariate_marginals()
        tail_probability = (1 - p) / 2
        sign = get_namespace(p).ones((), dtype=p.dtype, device=get_device(p))
        lower = marginals.quantile(tail_probability, sign)
        upper = marginals.quantile(tail_probability, -sign)
        return cast(lower, dtype), cast(upper, dtype)

    def to(self, backend: Any = None, *, device: Any = None, dtype: Any = None) -> Self:
        """This distribution on another backend, device or dtype.

        Parameters
        ----------
        backend : "numpy", "cupy", "torch", "jax" or an array module, optional
        device : a device of that backend, optional
        dtype : "float32", "float64" or a backend's dtype, optional
            By default the current dtype, or float32 if the device does not support float64.

        Examples
        --------
        >>> lg.MvNormal([0, 0], np.eye(2)).to(dtype="float32").mean.dtype
        dtype('float32')
        """
        target = DeviceTarget(self._like, backend, device, dtype)
        with backend_context(target.like):
            moved = self._map_leaves(lambda _, array: target.move_array(array))
            return moved._with_dtype(target.dtype)

    def _check_samples(self, name: str, x: Any) -> tuple[Array, DType]:
        """Validate the samples `x` (..., dim), and align their labels with `names`.

        Returns them as a floating array, and the dtype that results should have. `name` is the
        argument's name in error messages.
        """
        like = self._like
        if has_same_type(x, like):
            dtype = like.dtype
        else:
            x, dtype = as_lossless_float(name, align_last_axis(name, x, self._names), like)
        shape = x.shape
        if not shape or shape[-1] != like.shape[-1]:
            check_shape(name, x, like.shape[-1])
        if like.ndim > 1:
            check_broadcastable(**{name: shape[:-1]}, distribution=self.batch_shape)
        return x, dtype

    def _check_samples_with_missing(self, name: str, x: Any) -> tuple[Array, DType]:
        """Validate `x` (..., dim), in which NaN is a missing value and infinity is an error.

        Returns the aligned array and the result dtype. `name` is used in error messages.
        """
        x, dtype = self._check_samples(name, x)
        check_not_infinite(name, x, self._names)
        return x, dtype

    def _check_masked_samples(self, x: Any, observed: Any) -> tuple[Array, Array, DType]:
        """Validate and align `x` and its boolean mask `observed`, both of shape (..., dim).

        Returns both as arrays, and the dtype that results should have.
        """
        x, observed = align_arguments({"d": self._names}, x=(x, "d"), observed=(observed, "d"))
        x, dtype = self._check_samples("x", x)
        observed = as_mask("observed", observed, x)
        check_shape("observed", observed, self.dim)
        check_broadcastable(
            x=x.shape[:-1], observed=observed.shape[:-1], distribution=self.batch_shape
        )
        return x, observed, dtype

    def _check_vectors(
        self,
        name: str,
        values: Any,
        length: int,
        names: FeatureNames | None,
        require_finite: bool = True,
    ) -> tuple[Array, DType]:
        """Validate `values` (..., length), and align their labels with `names`.

        A scalar counts as a vector of length 1. Returns the floating array and the result dtype.
        `name` is the argument's name in error messages.
        """
        values, dtype = as_lossless_float(name, align_last_axis(name, values, names), self._like)
        values = values[None] if values.ndim == 0 else values
        if values.shape != (length,):
            check_shape(name, values, length)
            check_broadcastable(**{name: values.shape[:-1]}, distribution=self.batch_shape)
        if require_finite:
            check_finite(names, **{name: values})
        return values, dtype

    def _check_probabilities(self, p: Any) -> tuple[Array, DType]:
        """Validate probabilities `p`. Returns them in working precision, and the result dtype."""
        p, dtype = as_lossless_float("p", align_last_axis("p", p, self._names), self._like)
        is_invalid = ~((p >= 0) & (p <= 1))
        if read_any(is_invalid):
            first_invalid = to_host(p)[to_host(is_invalid)].flat[0]
            raise ValueError(f"p must lie from 0 to 1, got {first_invalid:g}")
        check_broadcastable(p=p.shape, coordinates=(*self.batch_shape, self.dim))
        return upcast(p), dtype

    def _check_out(self, out: Array, shape: Shape) -> Shape:
        """Validate the `out` of `sample`. Returns `shape`, inferred from `out` if it is empty."""
        like = self._like
        if is_immutable(like):
            raise TypeError("out cannot be used with JAX, whose arrays are immutable")
        if not hasattr(out, "dtype") or out.dtype != like.dtype:
            actual_type = getattr(out, "dtype", type(out).__name__)
            raise TypeError(f"out must be an array of dtype {like.dtype}, got {actual_type}")
        as_float_arrays(like, out=out)  # Raises if the backends or devices differ.
        trailing_shape = (*self.batch_shape, self.dim)
        shape = shape or tuple(out.shape[: max(0, out.ndim - len(trailing_shape))])
        expected_shape = (*shape, *trailing_shape)
        if tuple(out.shape) != expected_shape:
            raise ValueError(f"out must have shape {expected_shape}, got {tuple(out.shape)}")
        return shape

    def _downcast(self, array: Array) -> Array:
        """Cast `array`, usually in working precision, to this distribution's dtype."""
        return cast(array, self._like.dtype)

    def _format_repr(self, **details: Any) -> str:
        """Build the `repr` from the common attributes and a subclass's `details`."""
        like = self._like
        details = {"dim": self.dim, **details}
        if self._names:
            details["names"] = f"[{format_items(self._names)}]"
        if self.batch_shape:
            details["batch_shape"] = self.batch_shape
        details["dtype"] = str(like.dtype).rpartition(".")[2]
        if get_backend_name(like) != "numpy":
            details |= {"backend": get_backend_name(like), "device": getattr(like, "device", None)}
        arguments = ", ".join(f"{key}={value}" for key, value in details.items())
        return f"{type(self).__name__}({arguments})"

    # Subclasses implement the methods below. Their arguments are already validated and aligned:
    # `keep` and `given` are NumPy index arrays, and the public method attaches feature names.

    @property
    @abc.abstractmethod
    def _is_singular_allowed(self) -> bool:
        """Whether the distribution was built with `allow_singular=True`."""

    @abc.abstractmethod
    def _with_dtype(self, dtype: Any) -> Self:
        """Return this distribution with results of `dtype`; covariances keep working precision."""

    @abc.abstractmethod
    def _get_univariate_marginals(self) -> UnivariateMarginals:
        """Return the parameters of each coordinate's marginal distribution."""

    @abc.abstractmethod
    def _logpdf(self, x: Array, observed: Array = None) -> Array:
        """Compute the marginal log-density (...) of the `observed` entries of `x` (..., dim).

        Here and in every private method, `observed=None` means that no value is missing.
        """

    @abc.abstractmethod
    def _impute(self, x: Array, observed: Array) -> tuple[Array, Array]:
        """Compute each entry's mean and variance given the `observed` entries of `x` (..., dim)."""

    @abc.abstractmethod
    def _sample(self, shape: Shape, generator: RandomGenerator, out: Array) -> Array:
        """Draw samples of shape (*shape, *batch_shape, dim), into `out` unless it is None."""

    @abc.abstractmethod
    def _sample_missing(self, x: Array, observed: Array, generator: RandomGenerator) -> Array:
        """Draw the missing values of each row of `x` given its `observed` entries.

        `x` (..., dim) is already broadcast against `batch_shape`. The result has the shape of `x`,
        and the caller ignores its observed entries.
        """

    @abc.abstractmethod
    def _marginal(self, keep: Array) -> Family:
        """Return the marginal distribution of the coordinates `keep`."""

    @abc.abstractmethod
    def _condition(self, given: Array, values: Array, keep: Array, dtype: DType) -> Family:
        """Return the distribution of `keep`, in `dtype`, given `values` (..., given.size)."""

    @abc.abstractmethod
    def _affine(self, matrix: Array, offset: Array, dtype: DType, allow_singular: bool) -> Family:
        """Return the distribution of `matrix` x + `offset`, in `dtype`.

        `matrix` (..., m, dim) and `offset` (..., m) are in working precision.
        """


def _as_shape(shape: int | Shape) -> Shape:
    """Convert the `shape` argument of `sample` to a tuple of non-negative integers."""
    lengths = shape if isinstance(shape, (tuple, list)) else (shape,)
    return tuple([as_integer("shape", length, 0) for length in lengths])


def _split_labels_and_values(given: Any, names: FeatureNames | None) -> tuple[Any, Any]:
    """Split the labeled argument `given` of `condition` into its coordinates and their values.

    Integer keys of a mapping are indices, unless any of them is one of the integer `names`.
    """
    labels = get_axis_labels(given) or ()
    is_mapping = isinstance(given, Mapping)
    values = stack_columns("given", list(given.values())) if is_mapping else given
    is_positional = is_mapping and has_strings(names or ())
    if names and not is_positional and has_common_label(labels, names):
        return names.get_indices("given", labels), values
    if not (is_mapping or has_strings(labels)):
        raise TypeError(
            "values must be passed, unless given is a mapping or is labeled with the "
            f"distribution's names; got given of type {type(given).__name__}"
        )
    return list(labels), values


def _check_value_labels(labels: Labels, names: FeatureNames, given: Array) -> None:
    """Raise if the `labels` of the values include `names`, but none at the indices `given`."""
    given_names = select_names(names, given) or ()
    if labels and has_common_label(labels, names) and not has_common_label(labels, given_names):
        raise ValueError(
            f"values must have the names {format_items(given_names)} of the given coordinates, "
            f"got {format_items(labels)}"
        )
