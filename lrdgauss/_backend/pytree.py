"""Immutable trees of arrays, which pickling, saving, moving and JAX transformations traverse."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from .arrays import get_backend_name, is_array
from .autodiff import Array, get_transform_depth, is_abstract
from .devices import backend_context, configure_jax
from .import_hooks import register_import_hook
from .validation.feature_names import FeatureNames


class PyTree:
    """An object defined by the arrays and child nodes in `_fields`, and by its feature `_names`.

    Every other attribute is derived from those. `_fields` maps each field's name to its number of
    core axes, the trailing axes that are not batch axes. For a child node, these are the batch axes
    that the child has in addition to its parent's. An optional field may be None.

    If a subclass overrides `_apply_constraints`, a node that JAX unflattens keeps its children in
    `_raw_children` until a field is read.
    """

    _fields: ClassVar[dict[str, int]] = {}
    _first_field: ClassVar[str]
    _names: FeatureNames | None = None

    def __init_subclass__(cls) -> None:
        """Install the descriptors of constrained fields, and queue the class for JAX."""
        super().__init_subclass__()
        cls._first_field = next(iter(cls._fields), "")
        if "_apply_constraints" in vars(cls):
            for index, name in enumerate(cls._fields):
                setattr(cls, name, _ConstrainedField(index, vars(cls).get(name)))
        _UNREGISTERED_CLASSES.append(cls)

    def _set_fields(self, *values: Any) -> None:
        """Assign `values` in the order of `_fields`, and register any queued classes with JAX."""
        for index, name in enumerate(self._fields):
            setattr(self, name, values[index])
        while _UNREGISTERED_CLASSES:
            _register_with_jax(_UNREGISTERED_CLASSES.pop())

    @classmethod
    def _from_fields(cls, *values: Any) -> Self:
        """Create a node from valid field `values`, bypassing the constructor's validation."""
        node = object.__new__(cls)
        node._set_fields(*values)
        return node

    def _with_names(self, names: FeatureNames | None) -> Self:
        """Return a node with the fields of this one and the feature names `names`."""
        if names is self._names:
            return self
        node = self._from_fields(*self._get_fields())
        node._names = names
        return node

    def _get_fields(self) -> list[Any]:
        """Return the field values in the order of `_fields`."""
        return [getattr(self, name) for name in self._fields]

    def _get_leaves(self) -> list[Array]:
        """Return the arrays of this node and its descendants, depth first."""
        return [
            leaf
            for value in self._get_fields()
            if value is not None
            for leaf in (value._get_leaves() if isinstance(value, PyTree) else [value])
        ]

    def _get_first_leaf(self) -> Any:
        """Return the first array, or the placeholder that JAX has substituted for it."""
        attributes = self.__dict__
        if "_raw_children" in attributes:
            child = attributes["_raw_children"][0]
        else:
            child = attributes[self._first_field]
        return child._get_first_leaf() if isinstance(child, PyTree) else child

    def _map_leaves(
        self, function: Callable[..., Array], *others: Self, core_ndim: int = 0
    ) -> Self:
        """Return a node in which each leaf is `function(leaf_core_ndim, leaf, *other_leaves)`.

        `other_leaves` are the corresponding leaves of the nodes `others`. `leaf_core_ndim` is the
        leaf's number of core axes in this node, plus `core_ndim`.
        """
        mapped_values: list[Any] = []
        for name, field_core_ndim in self._fields.items():
            value = getattr(self, name)
            other_values = [getattr(other, name) for other in others]
            total_core_ndim = core_ndim + field_core_ndim
            if isinstance(value, PyTree):
                value = value._map_leaves(function, *other_values, core_ndim=total_core_ndim)
            elif value is not None:
                value = function(total_core_ndim, value, *other_values)
            mapped_values.append(value)
        return self._from_fields(*mapped_values)._with_names(self._names)

    def _get_jax_children(self) -> list[Any]:
        """Return the field values in the form in which they are exposed to JAX."""
        return self._get_fields()

    def _get_raw_children(self) -> Sequence[Any]:
        """Return the children as JAX supplied them, if it did, or else `_get_jax_children()`."""
        return vars(self).get("_raw_children") or self._get_jax_children()

    def _apply_constraints(self, *leaves: Any) -> tuple[Any, ...]:
        """Return valid field values from `leaves`, which `jax.tree.map` may have made invalid.

        A class whose fields have constraints overrides this. Valid leaves must pass unchanged.
        """
        return leaves

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields and the feature names, without cached values."""
        state = self._names and {"_names": self._names}
        return self._from_fields, tuple(self._get_fields()), state


_UNREGISTERED_CLASSES: list[type[PyTree]] = []


def _register_with_jax(node_class: type[PyTree]) -> None:
    """Register `node_class` as a JAX pytree node, as soon as JAX is imported.

    Only fields become leaves. A factorization is recomputed inside a transformation, so that
    gradients reach the parameters.
    """

    def flatten_node(node: PyTree) -> tuple[Sequence[Any], FeatureNames | None]:
        """Return the children of `node`, and its feature names as static data."""
        return node._get_raw_children(), node._names

    def unflatten_node(names: FeatureNames | None, children: Sequence[Any]) -> PyTree:
        """Create a node from its feature `names` and `children`, without validation."""
        node = object.__new__(node_class)
        if node_class._apply_constraints is PyTree._apply_constraints:
            node._set_fields(*children)
        else:
            # The children may be gradients or placeholders, so constraints are applied only when
            # a field is read.
            vars(node)["_raw_children"] = tuple(children)
        node._names = names
        return node

    def register_class() -> None:
        """Register the two functions with JAX, which has been imported."""
        sys.modules["jax"].tree_util.register_pytree_node(node_class, flatten_node, unflatten_node)

    register_import_hook("jax", register_class)


def with_backend_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to run in the `backend_context` of its first array or distribution."""

    @functools.wraps(function)
    def call_in_context(*args: Any, **kwargs: Any) -> T:
        # Fast path for methods of NumPy distributions, with a quarter of the loop's overhead.
        if type(getattr(args[0], "_like", None) if args else None) is np.ndarray:
            return function(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            like = getattr(value, "_like", value)
            if type(like) is np.ndarray:
                return function(*args, **kwargs)
            if is_array(like):
                if depth := get_transform_depth(like, current=True):
                    args = tuple(_copy_into_transform(arg, depth) for arg in args)
                    kwargs = {
                        name: _copy_into_transform(arg, depth) for name, arg in kwargs.items()
                    }
                with backend_context(like):
                    return function(*args, **kwargs)
        # A list or a mapping may still hold JAX arrays or distributions.
        with configure_jax() if "jax" in sys.modules else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call_in_context


def _copy_into_transform(value: Any, depth: int) -> Any:
    """Copy `value` if it is a node created outside the `torch.func` transform at `depth`.

    Values that are cached during the transform are then discarded with the copy, instead of
    outliving the transform. Any other `value` is returned unchanged.
    """
    if (
        isinstance(value, PyTree)
        and vars(value)
        and any(get_transform_depth(leaf) < depth for leaf in value._get_leaves())
    ):
        return value._map_leaves(lambda _, leaf: leaf.view_as(leaf))
    return value


class cached_array_property[T]:
    """A property that `function` computes from a node's fields on first access, and that is cached.

    The value must not depend on the mode of its first caller: torch's `no_grad` or `inference_mode`
    would detach it permanently, and a JAX trace would leak a tracer into the cache.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function
        self.__doc__ = function.__doc__

    def __get__(self, node: Any, owner: type | None = None) -> T:
        """Compute the value for `node`, and store it in the instance dictionary."""
        if node is None:
            return self  # type: ignore[return-value]
        leaf = node._get_first_leaf()
        if type(leaf) is np.ndarray:
            value = self._function(node)
        else:
            with backend_context(leaf), _default_mode_context(leaf):
                value = self._function(node)
        node.__dict__[self._function.__name__] = value
        return value


def _default_mode_context(leaf: Array) -> Any:
    """Return a context that suspends torch's gradient modes or JAX's staging, as `leaf` needs."""
    backend = get_backend_name(leaf)
    if backend == "torch":
        return sys.modules["torch"].inference_mode(False)  # This also overrides `no_grad`.
    if backend == "jax":
        return sys.modules["jax"].ensure_compile_time_eval()
    return contextlib.nullcontext()


class _ConstrainedField:
    """A descriptor that applies a node's constraints when field `field_index` is first read.

    It serves nodes that JAX has unflattened. Any other node stores the field in its instance
    dictionary, which takes precedence, or computes it with the cached property `fallback`.
    """

    def __init__(self, field_index: int, fallback: cached_array_property[Any] | None) -> None:
        self._field_index = field_index
        self._fallback = fallback

    def __get__(self, node: Any, owner: type | None = None) -> Any:
        """Set all fields of `node` from its raw children, and return this field's value."""
        if node is None or "_raw_children" not in vars(node):
            if self._fallback is None:
                raise AttributeError(f"the field at index {self._field_index} has not been set")
            return self._fallback.__get__(node)
        raw_children = vars(node)["_raw_children"]
        if is_abstract(leaf := node._get_first_leaf()):
            return raw_children[self._field_index]
        with backend_context(leaf), _default_mode_context(leaf):
            values = node._apply_constraints(*raw_children)
        node._set_fields(*values)
        return values[self._field_index]
