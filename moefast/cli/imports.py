"""--import MODULE: users' own methods, backbones, datasets and transforms, from the shell."""

import argparse
import sys
import traceback
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any


class ImportAction(argparse.Action):
    """Imports at once, and leaves nothing among the parsed flags."""

    def __call__(self, parser: Any, namespace: Any, name: Any, flag: str | None = None) -> None:
        import_extension(name)


def import_extension(name: str) -> None:
    """A module's name, for which the working directory comes first, or the path of a .py file."""
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise FileNotFoundError(f"cannot import {name}: there is no such file")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    invalidate_caches()
    try:
        module = import_module(file.stem if file else name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f"{f.filename}, line {f.lineno}: " for f in frames if f.name == "<module>"]
        cause = f"{own[0] if own else ''}{type(error).__name__}: {error}"
        raise ImportError(f"cannot import {name}: {cause}") from error
    meant = file or Path(folder, f"{name}.py")
    found = getattr(module, "__file__", None)
    if meant.is_file() and not (found and meant.samefile(found)):
        raise ImportError(f"{module.__name__} is the name of another module: rename {meant.name}")
