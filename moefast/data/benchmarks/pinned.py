"""Public files at fixed addresses, checked by their hashes."""

import hashlib
from pathlib import Path

from moefast.data.benchmarks.at_hand import require_leave_to_fetch
from moefast.data.formats.text_file import plain_or_compressed, read_bytes

HOST = "https://raw.githubusercontent.com"

Pins = dict[str, tuple[str, str]]  # by a file's name: its address on HOST, and its SHA-256


def fetch(pins: Pins, folder: Path) -> dict[str, bytes]:
    """The files' contents. Those that `folder` lacks are downloaded there."""
    contents = {}
    for name, (address, sha256) in pins.items():
        path = plain_or_compressed(folder / name) or _download(address, sha256, folder / name)
        contents[name] = read_bytes(path)
        if hashlib.sha256(contents[name]).hexdigest() != sha256:
            raise ValueError(f"{path} is not the pinned file: its SHA-256 should be {sha256}")
    return contents


def _download(address: str, sha256: str, path: Path) -> Path:
    import pooch

    require_leave_to_fetch()
    try:
        return Path(pooch.retrieve(url := f"{HOST}/{address}", sha256, path.name, path.parent))
    except OSError as error:
        advice = f"save it by hand as {path}"
        raise ConnectionError(f"cannot download {url} ({error}); {advice}") from error
