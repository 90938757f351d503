"""Read a `torch.save` archive of PyG data without running the code that its pickle names.

`torch.load(weights_only=True)` cannot do this: it refuses to fill the `defaultdict` that older
PyG releases wrote, whatever is allow-listed.
"""

import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


class Inert:
    """Stands in for a pickled object, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)  # checks the storage's bounds


def _numpy_scalar(dtype: Inert, content: bytes) -> Any:
    return np.frombuffer(content, np.dtype(dtype.arguments[0])).item()  # refuses object types


_GLOBALS: dict[str, Any] = {
    "torch_geometric.data.data.Data": Inert,
    "torch_geometric.data.data.DataEdgeAttr": Inert,
    "torch_geometric.data.data.DataTensorAttr": Inert,
    "torch_geometric.data.storage.GlobalStorage": Inert,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
    "torch.BoolStorage": torch.bool,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "__builtin__.dict": dict,
    "builtins.dict": dict,
    "numpy.dtype": Inert,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, folder: str, pickled: IO[bytes]) -> None:
        super().__init__(pickled)
        self.archive, self.folder = archive, folder
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _GLOBALS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which moefast will not run")
        return _GLOBALS[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, *_ = pid
        if key not in self.storages:
            content = bytearray(self.archive.read(f"{self.folder}data/{key}"))
            self.storages[key] = (
                torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            )
        return self.storages[key]


def read_torch_file(file: IO[bytes]) -> Any:
    """The saved object, with `Inert` in place of PyG's classes."""
    try:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0] + "/"
            with archive.open(folder + "data.pkl") as pickled:
                return _Unpickler(archive, folder, pickled).load()
    except pickle.UnpicklingError as error:
        raise ValueError(str(error)) from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is truncated, damaged or no torch.save archive ({error})") from error
