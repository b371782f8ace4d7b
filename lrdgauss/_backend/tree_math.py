"""Arithmetic on trees of arrays. A tree is an array, or a tuple or named tuple of trees."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from .autodiff import Array


def tree_map(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of `tree` and `other_trees`.

    All trees must have the same structure. The result has the tuple types of `tree`.
    """
    if not isinstance(tree, tuple):
        return function(tree, *other_trees)
    fields = [tree_map(function, *subtrees) for subtrees in zip(tree, *other_trees, strict=True)]
    return getattr(type(tree), "_make", tuple)(fields)


def tree_add(*trees: Any) -> Any:
    """Add `trees` of the same structure, leaf by leaf."""
    return functools.reduce(functools.partial(tree_map, operator.add), trees)


def tree_scale(tree: Any, factors: Array) -> Any:
    """Multiply each leaf (n, ...) of `tree` by `factors` (n,) along its first axis."""
    return tree_map(lambda leaf: leaf * factors[(slice(None), *[None] * (leaf.ndim - 1))], tree)
