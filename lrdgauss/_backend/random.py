"""Random number generation for every backend, on the device that uses the numbers."""

import math
import secrets
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import tuning
from .arrays import (
    Shape,
    clip_min,
    eps,
    from_host,
    get_backend_name,
    get_device,
    get_namespace,
    is_on_gpu,
)
from .autodiff import Array, is_in_jax_transform
from .host_transfer import to_host
from .parallel.executor import get_device_block_size, is_threadable, parallel_for, split_range
from .validation.arrays import as_integer

# (generator, n_rows, out or None) -> draws (n_rows, n_columns), written to `out` if it is given.
type DrawFunction = Callable[["RandomGenerator", int, Array], Array]

# JAX accepts no larger seed, and a seed should be valid on every backend.
_MAX_SEED = 2**63 - 1
# In elements. It is large because autograd copies the entire gradient once for each block.
_TORCH_BLOCK_SIZE = 2**24


class RandomGenerator:
    """A stateful source of random arrays with the backend, device and dtype of `like`.

    `rng` is that backend's generator or key, an integer seed, or None for the backend's global
    generator. JAX has none, so there None means fresh entropy.
    """

    def __init__(self, rng: Any, like: Array) -> None:
        self._like = like
        self._backend = get_backend_name(like)
        if isinstance(rng, np.random.SeedSequence | np.random.BitGenerator):
            rng = self._convert_numpy_rng(rng)
        if rng is None:
            self._backend_rng = self._get_default_generator()
        elif isinstance(rng, self._get_rng_type()):
            self._backend_rng = rng
        elif isinstance(rng, int | np.integer):
            self._backend_rng = self._make_seeded_rng(as_integer("rng", rng, 0, _MAX_SEED))
        else:
            raise TypeError(
                f"rng must be an integer seed or a {self._backend} generator or key, "
                f"got {type(rng).__module__}.{type(rng).__name__}"
            )

    def _get_default_generator(self) -> Any:
        """Return a generator that follows the global seed (None on torch), or a new JAX key."""
        if self._backend == "torch":
            return None
        if self._backend == "cupy":
            return sys.modules["cupy"].random.get_random_state()
        if self._backend != "jax":
            # The global Mersenne Twister is slower than PCG64, so it supplies only the seed.
            seed = np.random.randint(_MAX_SEED, dtype=np.int64)  # noqa: NPY002
            return self._make_seeded_rng(int(seed))
        # Entropy would be drawn once, during tracing, and reused by every call or batch member.
        if is_in_jax_transform():
            raise TypeError("rng must be a JAX key inside a transformation, got None")
        return self._make_seeded_rng(secrets.randbits(63))

    def _convert_numpy_rng(self, rng: np.random.SeedSequence | np.random.BitGenerator) -> Any:
        """Convert `rng` to a NumPy generator if the backend accepts one, or else to a seed.

        A seed cannot replace the state of a `BitGenerator`, so on other backends that is returned
        unchanged, for the caller to reject.
        """
        generator = np.random.default_rng(rng)
        if isinstance(generator, self._get_rng_type()):
            return generator
        is_seed = isinstance(rng, np.random.SeedSequence)
        return int(generator.integers(_MAX_SEED)) if is_seed else rng

    def _get_rng_type(self) -> Any:
        """Return the type, or tuple of types, of the backend's generators or keys."""
        if self._backend == "torch":
            return sys.modules["torch"].Generator
        if self._backend == "jax":
            return sys.modules["jax"].Array
        module = sys.modules["cupy"] if self._backend == "cupy" else np
        return module.random.Generator, module.random.RandomState

    def _make_seeded_rng(self, seed: int) -> Any:
        """Create a backend generator or key that depends on every bit of `seed`."""
        # torch on a CPU, and JAX without x64, would use only the low 32 bits of a seed.
        high_bits, low_bits = divmod(seed, 2**32)
        if self._backend == "torch":
            if high_bits and not is_on_gpu(self._like):
                seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
            return sys.modules["torch"].Generator(get_device(self._like)).manual_seed(seed)
        if self._backend == "jax":
            jax_random = sys.modules["jax"].random
            key = jax_random.key(np.uint32(low_bits))
            return jax_random.fold_in(key, high_bits) if high_bits else key
        return (sys.modules["cupy"] if self._backend == "cupy" else np).random.default_rng(seed)

    def get_block_rows(self, default_rows: int, row_width: int) -> int:
        """Return the number of rows of `row_width` elements to draw at once.

        The draws depend on the block boundaries, and `default_rows` on whether autograd records.
        Reentrant checkpointing repeats a draw with and without recording, so torch gets a fixed
        block size.
        """
        if self._backend != "torch":
            return default_rows
        block_size = max(get_device_block_size(self._like), _TORCH_BLOCK_SIZE)
        return max(1, block_size // max(1, row_width))

    def draw_in_blocks(
        self, draw: DrawFunction, shape: Shape, block_rows: int, out: Array
    ) -> Array:
        """Fill a matrix of `shape` (n_rows, n_columns) by calling `draw` on blocks of rows.

        `block_rows` is the maximum block length, subject to `get_block_rows`. The result is written
        to `out` unless that is None. `out` may have any leading axes with n_rows entries in total.

        NumPy's blocks run on threads, each with a generator that this one seeds. Other backends
        parallelize internally, and draw their blocks from this generator in sequence.
        """
        like = self._like
        n_rows, n_columns = shape
        threaded = is_threadable(like)
        block_rows = self.get_block_rows(block_rows, n_columns)
        if threaded and n_rows * n_columns >= tuning.MIN_THREADED_DRAW_SIZE:
            block_rows = min(block_rows, (n_rows + 1) // 2)
        block_slices = split_range(n_rows, block_rows)
        n_blocks = len(block_slices)
        if n_blocks == 1 and out is None:
            return draw(self, n_rows, None)
        if out is None:
            out = get_namespace(like).empty(shape, dtype=like.dtype, device=get_device(like))
        block_seeds = None
        if threaded and n_blocks > 1:
            block_seeds = self._backend_rng.random((n_blocks, 3)).view(np.uint64)

        def draw_block(index: int) -> None:
            """Draw block number `index` into `out`."""
            generator = self
            if block_seeds is not None:
                block_rng = np.random.Generator(np.random.SFC64(block_seeds[index]))
                generator = RandomGenerator(block_rng, like)
            block_slice = block_slices[index]
            block_length = block_slice.stop - block_slice.start
            if out.ndim == 2:
                draw(generator, block_length, out[block_slice, :])
            else:
                _write_rows(out, block_slice.start, draw(generator, block_length, None))

        parallel_for(draw_block, range(n_blocks), threaded)
        return out

    def normal(self, shape: Shape) -> Array:
        """Draw an array of `shape` from the standard normal distribution."""
        return self._draw_standard(shape, is_normal=True)

    def uniform(self, shape: Shape) -> Array:
        """Draw an array of `shape` from the uniform distribution on [0, 1]."""
        return self._draw_standard(shape, is_normal=False)

    def gamma(self, concentration: Array) -> Array:
        """Draw one standard gamma variate for each shape parameter in `concentration`.

        The result has the dtype of `concentration`, and is differentiable with respect to it.
        Backends without their own sampler draw on the host, which synchronizes the device.
        """
        rng = self._backend_rng
        if self._backend == "torch":
            return _draw_torch_gamma(concentration, rng)
        if self._backend == "jax":
            jax_random = sys.modules["jax"].random
            self._backend_rng, key = jax_random.split(rng)
            return jax_random.gamma(key, concentration, dtype=concentration.dtype)
        if self._backend == "cupy":
            concentration = get_namespace(concentration).asarray(concentration, copy=True)
            return rng.standard_gamma(concentration, concentration.shape)
        draws = rng.standard_gamma(to_host(concentration))
        return from_host(draws, concentration, concentration.dtype)

    def choice(self, weights: Array, n_draws: int) -> Array:
        """Draw indices (..., n_draws), with replacement, in proportion to `weights` (..., m)."""
        xp = get_namespace(weights)
        cumulative_weights = xp.cumulative_sum(weights, axis=-1)
        # A uniform draw of exactly zero would select index 0 even if its weight is zero.
        fractions = clip_min(self.uniform((*weights.shape[:-1], n_draws)), eps(self._like) ** 2)
        thresholds = fractions * cumulative_weights[..., -1:]
        if weights.ndim == 1:
            return xp.searchsorted(cumulative_weights[:-1], thresholds)
        return xp.count_nonzero(cumulative_weights[..., None, :-1] < thresholds[..., None], axis=-1)

    def _draw_standard(self, shape: Shape, is_normal: bool) -> Array:
        """Draw an array of `shape`: standard normal if `is_normal`, else uniform on [0, 1]."""
        like = self._like
        rng = self._backend_rng
        if self._backend == "numpy":
            return _draw_on_host(rng, shape, is_normal, like.dtype)
        if self._backend == "torch":
            draw = sys.modules["torch"].randn if is_normal else sys.modules["torch"].rand
            return draw(shape, generator=rng, dtype=like.dtype, device=like.device)
        if self._backend == "jax":
            jax_random = sys.modules["jax"].random
            self._backend_rng, key = jax_random.split(rng)
            draw = jax_random.normal if is_normal else jax_random.uniform
            return draw(key, shape, like.dtype)
        if self._backend == "cupy":
            if is_normal:
                return rng.standard_normal(shape, dtype=like.dtype)
            draw = rng.random_sample if hasattr(rng, "random_sample") else rng.random
            return draw(shape, dtype=like.dtype)
        host_dtype = np.float32 if like.dtype == get_namespace(like).float32 else np.float64
        return from_host(_draw_on_host(rng, shape, is_normal, host_dtype), like, like.dtype)


def _draw_torch_gamma(concentration: Array, generator: Any) -> Array:
    """Draw differentiable standard gamma variates with the private sampler that `Gamma` wraps.

    The public `Gamma.rsample` clamps in place, which warns and loops over the batch under `vmap`.
    """
    return sys.modules["torch"]._standard_gamma(concentration.contiguous(), generator=generator)


def _write_rows(out: Array, start: int, rows: Array) -> None:
    """Write `rows` (n_rows, d) to `out` (..., d), from flat index `start` of its leading axes.

    `out` need not be contiguous, so it cannot be reshaped. It is written one or more subarrays
    `out[index]` at a time, with recursion into any that `rows` covers only in part.
    """
    if out.ndim == 1:
        out[...] = rows[0, :]
        return
    n_rows = rows.shape[0]
    subarray_rows = math.prod(out.shape[1:-1])
    n_written = 0
    while n_written < n_rows:
        index, offset = divmod(start + n_written, subarray_rows)
        n_full_subarrays = 0 if offset else (n_rows - n_written) // subarray_rows
        if n_full_subarrays:
            stop = n_written + n_full_subarrays * subarray_rows
            out[index : index + n_full_subarrays, ...] = get_namespace(out).reshape(
                rows[n_written:stop, :], (n_full_subarrays, *out.shape[1:])
            )
        else:
            stop = min(n_rows, n_written + subarray_rows - offset)
            _write_rows(out[index, ...], offset, rows[n_written:stop, :])
        n_written = stop


def _draw_on_host(rng: Any, shape: Shape, is_normal: bool, dtype: Any) -> Array:
    """Draw a NumPy array of `shape` and `dtype`: standard normal if `is_normal`, else uniform."""
    # Draw in float64, because NumPy's float32 samplers are no faster and have shorter tails.
    draws = rng.standard_normal(shape) if is_normal else rng.random(shape)
    return draws.astype(dtype, copy=False)
