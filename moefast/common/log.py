"""Progress messages. They go to the logger "moefast", which prints them until told otherwise."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from moefast.common.notebook import in_notebook, show_line


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """A record's `line` is a key and a share of the work, as `show_line` takes them."""
        if (line := getattr(record, "line", None)) and in_notebook():
            return show_line(line[0], line[1], self.format(record))
        with tqdm.external_write_mode():  # above any progress bar
            print(self.format(record), flush=True)


logger = logging.getLogger("moefast")
logger.setLevel(logger.level or logging.INFO)
if not logger.handlers:
    logger.addHandler(_Printer())
    logger.propagate = False
_is_diverted = False


def hides_bars() -> bool | None:
    """As tqdm's `disable`, for which None means anywhere but on a terminal."""
    return True if _is_diverted or not logger.isEnabledFor(logging.INFO) else None


@contextmanager
def diverted(handler: logging.Handler) -> Iterator[None]:
    """Inside, messages go only to `handler`, and no bar is drawn."""
    global _is_diverted
    earlier = logger.handlers, logger.propagate, _is_diverted
    logger.handlers, logger.propagate, _is_diverted = [handler], False, True
    try:
        yield
    finally:
        logger.handlers, logger.propagate, _is_diverted = earlier
