"""Where a command's numbers and picture go."""

import errno
import warnings
from pathlib import Path
from typing import Any

from moefast.common.storage import JsonFormat, write_bytes

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


def write_report(
    out: Path | None, default: Path, name: str, form: JsonFormat, numbers: Any, picture: bytes
) -> None:
    """The `default` is in a run folder, which may be read-only. The printed table then stands."""
    folder = out or default
    try:
        form.write(folder / f"{name}.json", **numbers)
        write_bytes(folder / f"{name}.png", picture)
    except OSError as error:
        if out or error.errno not in _READ_ONLY:
            raise
        warnings.warn(f"{folder} cannot be written to: pass --out for the plot", stacklevel=2)
    else:
        print(f"wrote {folder / name}.json and {name}.png")
