"""Replace functions for good: wherever they are already known, and in modules that are yet to be imported."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from preflight._core import debug

# The stand-ins reach the real functions through these.
_LEFT_ALONE = ("posix", "_io")

Wrapper = Callable[..., Any]  # takes the original, and then the call's arguments


class _CompiledStandIn:
    """Stands for a compiled function or class. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, original: Any, wrapper: Wrapper) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._wrapper = original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._original,)


def stand_in(original: Any, wrapper: Wrapper) -> Any:
    """Return something that looks like `original`, and calls `wrapper` with it."""
    if not isinstance(original, types.FunctionType | types.MethodDescriptorType):
        return _CompiledStandIn(original, wrapper)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return function


def replace_everywhere(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Put each stand-in in its original's place in all modules, under whatever name they imported it."""
    by_identity = {id(original): replacement for original, replacement in pairs}
    for name, module in list(sys.modules.items()) if pairs else ():
        if name not in _LEFT_ALONE and issubclass(type(module), types.ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module would load itself if asked
            names.update({key: by_identity[id(value)] for key, value in names.items() if id(value) in by_identity})


def wrap_on_import(module: str, wrappers: dict[str, Wrapper]) -> None:
    """Wrap a module's functions and `Class.method`s, now or when it is imported. Any that it lacks are skipped."""

    def wrap(loaded: types.ModuleType) -> None:
        functions = []
        for dotted, wrapper in wrappers.items():
            with debug.suppress(AttributeError, TypeError):  # another version of the library
                *owners, name = dotted.split(".")
                owner = functools.reduce(getattr, owners, loaded)
                original = getattr(owner, name)
                if isinstance(original, types.MethodType) and isinstance(original.__self__, type):
                    setattr(owner, name, classmethod(stand_in(original.__func__, wrapper)))
                    continue
                setattr(owner, name, replacement := stand_in(original, wrapper))
                functions += [] if owners else [(original, replacement)]
        replace_everywhere(functions)

    on_import(module, wrap)


def on_import(module: str, action: Callable[[types.ModuleType], None]) -> None:
    """Call `action` with a module, now or when it has been imported."""
    if module in sys.modules:
        action(sys.modules[module])
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.waiting.setdefault(module, []).append(action)


class _Watcher:
    """A finder that leaves the finding to the others, and acts once the module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[types.ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        actions = self._watcher.waiting.pop(name, [])  # taken first, because OpenCV imports itself again
        try:
            self._loader.exec_module(module)
        except BaseException:
            self._watcher.waiting[name] = actions
            raise
        for action in actions:
            action(sys.modules.get(name, module))


def _same(thing: Any) -> Any:
    return thing


_WATCHER = _Watcher()
