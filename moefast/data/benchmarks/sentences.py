"""Sentence graphs: dependency trees whose nodes carry BERT's vector for their token."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from moefast.common.log import hides_bars
from moefast.common.optional import optional_import
from moefast.data.formats.text_file import read_text
from moefast.data.graphs import Graphs, offsets

ENCODER = "google-bert/bert-base-uncased"
SENTENCES_PER_BATCH = 64


class Tree(NamedTuple):
    tokens: list[str]
    heads: list[int]  # 1-based, 0 for the root
    label: int  # the class, from 0


def read_trees(path: Path, labels: Sequence[int]) -> list[Tree]:
    """Read one JSON object a line; a label's position in `labels` becomes its class."""
    trees = []
    # Not splitlines(): JSON strings may hold Unicode's other line separators.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                trees.append(_parse_tree(json.loads(line), labels))
            except json.JSONDecodeError as error:
                cause = f"each line must be one JSON object ({error.msg})"
                raise ValueError(f"{path}, line {number}: {cause}") from error
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
    if not trees:
        raise ValueError(f"{path} holds no sentences")
    return trees


def _parse_tree(record: Any, labels: Sequence[int]) -> Tree:
    if not isinstance(record, dict) or not record.keys() >= set(Tree._fields):
        raise ValueError("expected an object with tokens, heads and label")
    tokens, heads, label = (record[name] for name in Tree._fields)
    if not (isinstance(tokens, list) and tokens and all(isinstance(t, str) for t in tokens)):
        raise ValueError("tokens must be a non-empty list of strings")
    valid_heads = range(len(tokens) + 1)
    if not isinstance(heads, list) or len(heads) != len(tokens):
        raise ValueError(f"heads must be a list with one entry for each of {len(tokens)} tokens")
    if any(head not in valid_heads or head == own for own, head in enumerate(heads, 1)):
        raise ValueError("each head must be another token's position as a number from 1, or 0")
    if label not in labels:
        raise ValueError(f"label {label!r} is not one of {list(labels)}")
    return Tree(tokens, [int(head) for head in heads], labels.index(label))


def sentence_graphs(trees: Sequence[Tree]) -> Graphs:
    edge_lists = []
    for tree in trees:
        arcs = [(head - 1, node) for node, head in enumerate(tree.heads) if head]
        edge_lists.append([(node, head) for head, node in arcs] + arcs)
    edges = [edge for edge_list in edge_lists for edge in edge_list]
    return Graphs(
        x=embed([tree.tokens for tree in trees]),
        edge_index=torch.tensor(edges, dtype=torch.int64).view(-1, 2).T.contiguous(),
        node_ptr=offsets([len(tree.tokens) for tree in trees]),
        edge_ptr=offsets([len(edge_list) for edge_list in edge_lists]),
        y=torch.tensor([tree.label for tree in trees]),
    )


@torch.no_grad()
def embed(sentences: Sequence[list[str]]) -> Tensor:
    """One row per token: the mean of its word pieces in the encoder's last layer."""
    tokenizer, encoder = _load_encoder()
    # A token of control characters has no word piece, and would have no vector.
    blank = {token for token in set().union(*sentences) if not tokenizer.tokenize(token)}
    words = [[tokenizer.unk_token if t in blank else t for t in tokens] for tokens in sentences]
    pieces = tokenizer(words, is_split_into_words=True)
    lengths = [len(ids) for ids in pieces["input_ids"]]
    if max(lengths) > (limit := encoder.config.max_position_embeddings):
        raise ValueError(
            f"sentence {lengths.index(max(lengths)) + 1} has {max(lengths)} word pieces, "
            f"and {ENCODER} takes {limit}"
        )

    ptr = offsets([len(tokens) for tokens in sentences]).tolist()
    features = torch.zeros(ptr[-1], encoder.config.hidden_size)
    by_length = sorted(range(len(sentences)), key=lengths.__getitem__)  # to pad little
    bar: dict[str, Any] = {"desc": "BERT features", "unit": "piece", "mininterval": 1}
    with tqdm(total=sum(lengths), disable=bool(hides_bars()), **bar) as progress:
        for start in range(0, len(by_length), SENTENCES_PER_BATCH):
            chosen = by_length[start : start + SENTENCES_PER_BATCH]
            ids = [pieces["input_ids"][i] for i in chosen]
            inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
            for i, states in zip(chosen, encoder(**inputs).last_hidden_state, strict=True):
                word = torch.tensor(pieces.word_ids(i)[1:-1])  # without [CLS] and [SEP]
                rows = features[ptr[i] : ptr[i + 1]]
                rows.index_add_(0, word, states[1 : lengths[i] - 1])
                rows /= word.bincount()[:, None]
                progress.update(lengths[i])
    return features


def _load_encoder() -> tuple[Any, Any]:
    transformers = optional_import("transformers", "text")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it reports the pre-training heads that it leaves out
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
        return tokenizer, transformers.AutoModel.from_pretrained(ENCODER).eval()
    finally:
        logging.set_verbosity(verbosity)
