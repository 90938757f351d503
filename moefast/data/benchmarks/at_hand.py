"""Lets a caller that can do without a benchmark take it only if this machine has it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MAY_FETCH = ContextVar("may_fetch", default=True)


@contextmanager
def without_fetching() -> Iterator[None]:
    token = _MAY_FETCH.set(False)
    try:
        yield
    finally:
        _MAY_FETCH.reset(token)


def require_leave_to_fetch() -> None:
    """Ahead of a download, or of work that takes as long."""
    if not _MAY_FETCH.get():
        raise FileNotFoundError("the benchmark is not in the cache; moefast evaluate fetches it")
