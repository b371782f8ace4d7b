"""Callbacks that run when a module is imported, and are registered without importing it."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

_IMPORT_HOOKS: dict[str, _ImportHook] = {}


def register_import_hook(module_name: str, callback: Callable[[], None]) -> None:
    """Run `callback` once the top-level module `module_name` is imported, or now if it is."""
    if module_name in sys.modules:
        callback()
    elif module_name in _IMPORT_HOOKS:
        _IMPORT_HOOKS[module_name].callbacks.append(callback)
    elif _is_installed(module_name):
        hook = _IMPORT_HOOKS.setdefault(module_name, _ImportHook(module_name, callback))
        sys.meta_path.insert(0, hook)


@functools.cache
def _is_installed(module_name: str) -> bool:
    """Whether the module `module_name` can be found, without importing it."""
    return importlib.util.find_spec(module_name) is not None


class _ImportHook:
    """A meta path finder and loader that runs `callbacks` after `module_name` is executed.

    It delegates finding and loading to the other finders, and removes itself after the import.
    """

    def __init__(self, module_name: str, callback: Callable[[], None]) -> None:
        self._module_name = module_name
        self.callbacks = [callback]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Return the spec that the later finders give for `name`, with this hook as its loader."""
        if name != self._module_name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                self._loader: Any = spec.loader
                spec.loader = self  # type: ignore[assignment]
                return spec
        return None

    def __getattr__(self, name: str) -> Any:
        """Delegate every other attribute to the original loader."""
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        """Execute `module` with its original loader, remove this hook, and run the callbacks."""
        module.__loader__ = module.__spec__.loader = self._loader
        module.__loader__.exec_module(module)
        sys.meta_path.remove(self)
        for callback in _IMPORT_HOOKS.pop(self._module_name).callbacks:
            callback()
