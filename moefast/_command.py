"""What commands share: flags from dataclasses, and errors as one line."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NoReturn

EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, ArithmeticError, RuntimeError)


class Parser(argparse.ArgumentParser):
    """Yields only the flags that were given, and never guesses one from a prefix."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def add_options(self, title: str, config: type) -> None:
        group = self.add_argument_group(title)
        for field in fields(config):
            default = "" if field.default is None else f" (default: {field.default})"
            settings: dict[str, Any] = {"help": field.metadata["help"] + default}
            if field.type is bool:
                settings["action"] = argparse.BooleanOptionalAction
            else:
                choices = field.metadata["choices"]
                metavar = "|".join(choices) or {int: "N", float: "X"}.get(field.type, "NAME")  # type: ignore[arg-type]
                settings |= {"type": field.type, "metavar": metavar}
            group.add_argument("--" + field.name.replace("_", "-"), **settings)


def run_command(body: Callable[[], None], on_interrupt: str) -> int:
    """The exit status. MOEFAST_TRACEBACK=1 shows where an error came from."""
    try:
        body()
    except KeyboardInterrupt:
        print(f"interrupted: {on_interrupt}", file=sys.stderr)
        return 130
    except (*EXPECTED_ERRORS, MemoryError) as error:
        if os.environ.get("MOEFAST_TRACEBACK"):
            raise
        message = "out of memory" if isinstance(error, MemoryError) else str(error)
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        return 2
    return 0
