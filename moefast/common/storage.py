"""Versioned files that are written whole or not at all, and hold no pickled code."""

import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64, xxh32_hexdigest

# safetensors caps its header at 100 MB. A long one, as with millions of SMILES, goes in a tensor.
LONGEST_HEADER = 1 << 24
_HEADER_TENSOR = "moefast.header"


def cache_folder() -> Path:
    if folder := os.environ.get("MOEFAST_CACHE"):
        return Path(folder).expanduser()
    from platformdirs import user_cache_path  # so that offline machines can do without it

    return user_cache_path("moefast")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without an error.

    Of two writers, the later one wins whole. A symbolic link stays, and its target is replaced.
    A pipe or a device cannot be replaced, and is itself yielded.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(_scratch_name(target, secrets.token_hex(8)))
    try:
        scratch.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    try:
        mode = (target if os.path.lexists(target) else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)  # safetensors swaps in a file that only its owner can read
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_name(path: Path, writer: str) -> str:
    return f".{xxh32_hexdigest(os.fsencode(path.name))}-{writer}.partial"  # short for any name


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


class JsonFormat(NamedTuple):
    """A kind of JSON file, which names its format and version."""

    kind: str
    version: int

    def write(self, path: Path, **content: Any) -> None:
        text = json.dumps({"format": self.kind, "version": self.version} | content, indent=2)
        write_bytes(path, f"{text}\n".encode())

    def read(self, path: Path) -> dict[str, Any]:
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated or damaged ({error})") from error
        _check_format(path, stored, self.kind, self.version)
        return stored


def _check_format(path: Path, header: Any, kind: str, version: int) -> None:
    """Refuse a file of another kind, or of a version that this release cannot read."""
    if not isinstance(header, dict) or header.get("format") != kind:
        raise ValueError(f"{path} is not a {kind}")
    if header.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this moefast reads "
            f"version {version}: upgrade moefast"
        )


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], kind: str, version: int, **header: Any
) -> None:
    with staged_tensors(path, tensors, kind, version, **header):
        pass


@contextmanager
def staged_tensors(
    path: Path, tensors: Mapping[str, Tensor], kind: str, version: int, **header: Any
) -> Iterator[None]:
    """Entering copies the tensors out. Leaving waits for the disk, and replaces `path`.

    The caller holds a lock on `path`, so what a killed writer left can be removed.
    """
    for leftover in path.parent.glob(_scratch_name(path, "*")):
        leftover.unlink(missing_ok=True)
    about = {"format": kind, "version": version}
    text = json.dumps(about | header)
    on_host = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    storages = Counter(value.untyped_storage().data_ptr() for value in on_host.values())
    for name, value in on_host.items():
        if storages[value.untyped_storage().data_ptr()] > 1:  # safetensors refuses tied weights
            on_host[name] = value.clone()
    if len(text) > LONGEST_HEADER:
        on_host[_HEADER_TENSOR] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        text = json.dumps(about)
    with replacing(path) as scratch:
        try:
            save_file(on_host, scratch, {"moefast": text, "checksum": checksum(on_host, text)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        del tensors, on_host  # a GPU's tensors were copied to the host
        yield


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the memory-mapped tensors and the header of a file from `write_tensors`."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        text = metadata.get("moefast", "null")
        if "checksum" in metadata and metadata["checksum"] != checksum(tensors, text):
            raise ValueError("its checksum does not match")  # the earliest files have none
        long_header = tensors.pop(_HEADER_TENSOR, None)
        header = json.loads(text if long_header is None else long_header.numpy().tobytes())
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"the {kind} {path} is truncated or damaged ({error})") from error
    _check_format(path, header, kind, version)
    return tensors, header


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """XXH3 of a text, and of the names, types, shapes and values of tensors on the CPU."""
    digest = xxh3_64(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        if value.numel():
            digest.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
