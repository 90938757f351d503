"""Tables of methods, backbones, datasets and transforms, to which users add their own."""

import traceback
import warnings
from importlib.metadata import entry_points
from typing import Any, TypeVar

T = TypeVar("T")
ENTRY_POINTS = "moefast.extensions"
REGISTRIES: dict[str, "Registry[Any]"] = {}
_has_loaded = False


class Registry(dict[str, T]):
    """Built-in names are fixed, since stored runs rely on them. Users' names may be replaced."""

    def __init__(self, kind: str, built_in: dict[str, T]) -> None:
        super().__init__(built_in)
        self.kind, self.reserved = kind, set(built_in)
        self.modules: dict[str, str | None] = {}  # None for a script or a notebook
        REGISTRIES[kind] = self

    def add(self, name: str, value: T) -> None:
        if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
            raise ValueError(f"a {self.kind}'s name must be a word like 'my-idea', got {name!r}")
        if name in self.reserved:
            raise ValueError(f"a {self.kind}'s name must be a new word, and {name!r} is moefast's")
        self[name], self.modules[name] = value, _module_being_imported()

    def own(self) -> dict[str, T]:
        return {name: value for name, value in self.items() if name not in self.reserved}

    def __reduce__(self) -> tuple[Any, ...]:
        return _registry_of, (self.kind,)  # an option's `choices` stay live in a worker


def _registry_of(kind: str) -> Registry[Any]:
    return REGISTRIES[kind]


def _module_being_imported() -> str | None:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    top = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    name = top.f_globals.get("__name__") if top else None
    return None if name == "__main__" else name


def load_installed() -> None:
    """Import the modules that packages announce, once. What was registered before them wins."""
    global _has_loaded
    if _has_loaded:
        return
    _has_loaded = True
    earlier = [(each, each.own(), dict(each.modules)) for each in REGISTRIES.values()]
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # one broken package must not end all use of moefast
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"the extension {entry.value} is left out ({cause})", stacklevel=2)
    for registry, own, modules in earlier:
        registry.update(own)
        registry.modules.update(modules)
