"""A call for another process, with the state of this one that decides its result."""

import json
import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from moefast.common.log import diverted, logger
from moefast.common.registry import REGISTRIES, load_installed
from moefast.ops.backend import requested, use_backend
from moefast.runs.extensions import Modules


class Errand:
    """`call(device)` may use the registered `names`, also those of a script or a notebook."""

    def __init__(self, call: Callable[[torch.device], Any], names: Modules, relay: "Relay") -> None:
        import cloudpickle

        own = {kind: {name: REGISTRIES[kind][name] for name in names[kind]} for kind in names}
        try:
            self.pickled = cloudpickle.dumps((call, own))
        except (pickle.PicklingError, TypeError) as error:
            listed = ", ".join(f"the {kind} {name}" for kind in own for name in own[kind])
            raise TypeError(
                f"{listed} cannot be sent to a worker ({error}): define it in a module"
            ) from error
        self.relay, self.paths, self.level = relay, list(sys.path), logger.getEffectiveLevel()
        self.threads, self.backend = torch.get_num_threads(), requested()
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()

    def __call__(self, device: torch.device) -> Any:
        sys.path[:] = dict.fromkeys([*self.paths, *sys.path])
        import_module("moefast.runs.config")  # which makes every registry
        with warnings.catch_warnings(record=True):  # the sender has shown them
            load_installed()
            call, own = pickle.loads(self.pickled)
        for kind, values in own.items():
            REGISTRIES[kind].update(values)
        if self.threads != torch.get_num_threads():
            torch.set_num_threads(self.threads)
        if self.is_deterministic:
            torch.use_deterministic_algorithms(True)
        logger.setLevel(self.level)
        name, instruction_set = self.backend
        backend = use_backend(name, instruction_set=instruction_set) if name else nullcontext()
        with self.relay.sending(), backend:
            try:
                return call(device)
            except Exception as error:
                if _can_travel(error):
                    raise
                raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _can_travel(error: Exception) -> bool:
    """A user's exception with arguments of its own is often pickled, and then not rebuilt."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


class Relay:
    """A worker's messages and warnings reach its sender through a file, as a cluster needs."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label, self.position = path.absolute(), label, 0

    @contextmanager
    def sending(self) -> Iterator[None]:
        with diverted(_Sender(self)), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: self.send(warning=str(message))
            yield

    def send(self, **message: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(message) + "\n")

    def show_news(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.position)
            whole_lines = file.read().split(b"\n")[:-1]
        for line in whole_lines:
            self.position += len(line) + 1
            if "warning" in (message := json.loads(line)):
                warnings.warn(message["warning"], stacklevel=1)
            else:
                logger.info(f"{self.label}  {message['text']}", extra={"line": message["line"]})


class _Sender(logging.Handler):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.relay = relay

    def emit(self, record: logging.LogRecord) -> None:
        self.relay.send(text=record.getMessage(), line=getattr(record, "line", None))
