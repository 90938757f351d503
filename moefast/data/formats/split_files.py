"""Files that say which rows belong to which part of a split."""

import io
import json
import re
from pathlib import Path
from pickle import PickleError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from moefast.common.storage import JsonFormat
from moefast.data.formats.pickles import RestrictedUnpickler, read_torch_file, rebuilt
from moefast.data.formats.text_file import read_bytes, read_lines, read_text, suffix_of

ROWS = JsonFormat("run rows", 1)  # a run folder's rows.json
BINARY_SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".pkl", ".pckl", ".pickle")
SUFFIXES = (*BINARY_SUFFIXES, ".json", ".csv", ".tsv", ".txt", ".index", ".idx")


def read_split_file(path: Path, encoding: str | None) -> Any:
    """Its dicts, lists and arrays; of a text file, the cells of each line."""
    suffix = suffix_of(path)
    if suffix == ".json":
        content = json.loads(read_text(path, encoding))
        is_of_run = isinstance(content, dict) and content.get("format") == ROWS.kind
        return ROWS.read(path)["splits"] if is_of_run else content
    if suffix not in BINARY_SUFFIXES:
        lines = [line.strip() for line in read_lines(path, encoding) if line.strip()]
        separators = r"[,;\t\[\]]|(?<=\d) +"  # a space may be within a word such as "Test set"
        return [[c.strip(' "') for c in re.split(separators, line)] for line in lines]
    file = io.BytesIO(read_bytes(path))
    if suffix in (".pt", ".pth"):
        return rebuilt(read_torch_file(file)[0])
    try:
        if suffix in (".npy", ".npz"):
            arrays = np.load(file, allow_pickle=False)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
        return rebuilt(RestrictedUnpickler(file).load())
    except (PickleError, BadZipFile, EOFError) as error:
        raise ValueError(str(error)) from error
