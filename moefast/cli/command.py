"""What commands share: flags from dataclasses, and errors as one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import Field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from moefast.cli.imports import ImportAction
from moefast.common.checks import usable_device
from moefast.common.options import LIMITS
from moefast.ops.backend import BACKENDS, use_backend

EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, ArithmeticError, RuntimeError)
_NO_MEMORY = "DefaultCPUAllocator"  # PyTorch raises a plain RuntimeError
_READING_OPTIONS = {"smiles_column", "encoding", "decimal", "edges"}
_METAVARS: dict[Any, str] = {int: "N", float: "X"}


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ of --out=~/run


class Parser(argparse.ArgumentParser):
    """Yields only the flags that were given, and never guesses one from a prefix."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    @property
    def actions(self) -> dict[str, argparse.Action]:
        return {action.dest: action for action in self._actions}

    def add_path(self, name: str, metavar: str, help: str, **settings: Any) -> None:
        self.add_argument(name, type=_path, metavar=metavar, help=help, **settings)

    def add_number(self, name: str, help: str, **settings: Any) -> None:
        self.add_argument(name, type=int, metavar="N", help=help, **settings)

    def add_import_option(self) -> None:
        about = "a module or .py file that registers your own method, backbone or dataset"
        self.add_argument("--import", action=ImportAction, metavar="MODULE", help=about)

    def add_device_options(self) -> None:
        """With --import, since whatever runs a model may need users' code for it."""
        self.add_import_option()
        kernels = "the kernels to run (default: the fastest for the device)"
        self.add_argument("--backend", metavar="|".join(BACKENDS), help=kernels)
        self.add_argument("--device", help="a PyTorch device, such as cuda:0 (default: cpu)")

    def add_relocation_options(self) -> None:
        moved = "where the run's own data is now, if it has moved"
        self.add_path("--data", "PATH", moved)
        self.add_path("--good-root", "DIR", moved, dest="data")

    def add_reading_options(self, nodes: bool = True) -> None:
        """How to read a FILE of new graphs."""
        smiles = "the column of SMILES (default: found by its name)"
        self.add_argument("--smiles-column", metavar="NAME", help=smiles)
        self.add_argument("--encoding", metavar="NAME", help="of FILE's text (default: UTF-8)")
        if nodes:
            self.add_argument("--decimal", metavar="point|comma", help="of the nodes' features")
            self.add_path("--edges", "CSV", "the table of edges, if FILE is a table of nodes")

    def add_options(self, title: str, options: Iterable[Field[Any]]) -> None:
        group = self.add_argument_group(title)
        for field in options:
            about, kind = field.metadata, field.type
            default = "" if field.default is None else f" (default: {field.default})"
            limit = f", at most {LIMITS[field.name]}" if field.name in LIMITS else ""
            metavar = about.get("metavar") or "|".join(about.get("choices", ()))
            settings: dict[str, Any] = {"metavar": metavar or _METAVARS.get(kind, "NAME")}
            if kind is bool:
                settings = {"action": argparse.BooleanOptionalAction}
            else:
                settings |= {"nargs": "+"} if kind is list else {"type": kind}
            flag = "--" + field.name.replace("_", "-")
            group.add_argument(flag, help=about.get("help", "") + limit + default, **settings)


def reading_options(given: dict[str, Any]) -> dict[str, Any]:
    """Those flags of `add_reading_options` that were given."""
    return {name: given[name] for name in given.keys() & _READING_OPTIONS}


@contextmanager
def chosen_device(given: dict[str, Any]) -> Iterator[torch.device]:
    """Take the flags of `add_device_options` out of `given`, and apply them."""
    device, backend = usable_device(given.pop("device", "cpu")), given.pop("backend", None)
    with use_backend(backend) if backend else nullcontext():
        yield device


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {' '.join(str(message).split())}", file=sys.stderr)


def command(on_interrupt: str) -> Callable[[Callable[..., None]], Callable[..., int]]:
    """Makes a function of the arguments print an error as one line, and return an exit status."""

    def run(body: Callable[..., None], arguments: Sequence[str] | None = None) -> int:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                body(arguments)
        except KeyboardInterrupt:
            print(f"interrupted: {on_interrupt}", file=sys.stderr)
            return 130
        except (*EXPECTED_ERRORS, MemoryError) as error:
            if os.environ.get("MOEFAST_TRACEBACK"):
                raise
            message = str(error)
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or _NO_MEMORY in message:
                message = "out of memory: try a lower --batch-size, or a smaller model"
            if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
                letter = ascii(error.object[error.start])
                message = f"the output's encoding cannot hold {letter}: set PYTHONUTF8=1"
            print(f"error: {' '.join(message.split())}", file=sys.stderr)
            return 2
        return 0

    return lambda body: partial(run, body)
