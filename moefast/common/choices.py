"""Which configuration each large product runs in. They round differently, so choices are kept."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from moefast.common.storage import JsonFormat

FORMAT = JsonFormat("kernel choices", 1)


class Choices:
    """The names of configurations, by a description of the product, in a file."""

    def __init__(self, path: Path, names: dict[str, str]) -> None:
        self.path, self.names = path, names

    def keep(self, product: str, name: str) -> None:
        if self.names.get(product) != name:
            self.names[product] = name
            FORMAT.write(self.path, choices=self.names)

    def agree(self, product: str, name: str, names: Collection[str]) -> str:
        """Keep `name`, unless the worker of another seed has kept one of `names` meanwhile."""
        if self.names.get(product) != name:
            with FileLock(self.path.with_name(".kernels.lock")):
                self.names |= FORMAT.read(self.path)["choices"] if self.path.exists() else {}
                if self.names.get(product) not in names:
                    self.keep(product, name)
        return self.names[product]


class CachedChoices(Choices):
    """A file that cannot be read or written costs only the time to choose again."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, {})
        with suppress(OSError, ValueError):
            self.names = FORMAT.read(path)["choices"]

    def keep(self, product: str, name: str) -> None:
        with suppress(OSError):
            super().keep(product, name)


of_runs: list[Choices] = []  # not thread-local, since a backward pass has a thread of its own


@contextmanager
def kept_in(path: Path) -> Iterator[None]:
    """Inside, the choices in this file hold, and it gains those that it lacks."""
    of_runs.append(own := Choices(path, FORMAT.read(path)["choices"] if path.exists() else {}))
    try:
        yield
    finally:
        of_runs.remove(own)
