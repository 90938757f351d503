"""What the words in a column of labels mean: missing, yes or no, an amount, or a class."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from moefast.data.formats.table import listed
from moefast.data.user.columns import Column, Value, spelling
from moefast.data.user.reports import places

_SPREADSHEET_ERROR = re.compile(r"#[^\s#]+[!?]|#n/?[a-z]|#+|err:\d+")
_MISSING = re.compile(
    r"[-‐–—?._/]+|n[./]? ?[adtrm]\.?|none|nil|<na>|nat|\\n|tbd|pending|missing"  # noqa: RUF001
    r"|unknown|unlabell?ed|untested|undetermined|undefined|unspecified|inconclusive|\(?blank\)?"
    r"|no[ _](data|result|value)|not[ _](determined|tested|measured|available|applicable|reported)"
)
# Beside one of these, or a single other word, a mark for "missing" is a grade on their scale.
_GRADES = {"-": r"\++", "none": "mild|moderate|severe|weak|strong|slight|partial|low|medium|high"}
_ANSWERS: dict[Value, bool] = {1.0: True, 0.0: False}
_ANSWERS |= dict.fromkeys(["yes", "y", "true", "t", "pos", "positive", "+", "active"], True)
_ANSWERS |= dict.fromkeys(["no", "n", "false", "f", "neg", "negative", "-", "inactive"], False)
_NEGATIVE = re.compile(r"no|n|false|f|neg|negative|inactive|absent|decoy|(non|not|no)[-_ ]?\w.*")
_BOUND = re.compile(r"[<>≤≥~]=? *[-+]?[\d.].*|[\d.,]+ *(-|–|to) *[\d.,]+( .*)?")  # noqa: RUF001
_AMOUNT = re.compile(
    r"[=$€£]? *[-+]?\d[\d.,]*(e[-+]?\d+)? *(([fpnuμmck]?(m|g|l|mol|s|cal|j|da|ev)|h|hours?|min"
    r"|days?|ppm|ppb|°?[cfk]|%|€)([/. ].*)?|(±|\+/-|\().*)|[=$€£] *[\d.,]+"
)


def answer(value: Value) -> bool | None:
    """Whether a word or number says yes or no, if it says either."""
    return _ANSWERS.get(stem(value) if isinstance(value, str) else value)


def is_negative(word: str) -> bool:
    return bool(_NEGATIVE.fullmatch(word.casefold()))


def is_bound(word: str) -> bool:
    """Such as ">10" or "1-5"."""
    return bool(_BOUND.fullmatch(spelling(word)))


def is_amount(word: str) -> bool:
    """Such as "10 nM" or "45%"."""
    return bool(_AMOUNT.fullmatch(spelling(word)))


def stem(word: str) -> str:
    return re.sub(r"(?<=[^\W\d_])([-_\s]+(?=[^\W\d_])|\.$)", "", spelling(word))


def missing_marks(column: Column, given: Sequence[str] | None) -> list[Value]:
    """The column's values that stand for "missing": those `given`, or else the usual ones."""
    marks: list[Value] = [w for w in column.words if _SPREADSHEET_ERROR.fullmatch(spelling(w))]
    if given is not None:
        cells = dict(zip(column.cells, column.values, strict=True))
        wanted = {spelling(mark) for mark in given}
        return marks + [
            value
            for cell, value in cells.items()
            if value is not None and wanted & {spelling(cell), class_name(value)}
        ]
    words = list(map(spelling, column.words))

    def is_grade(word: str) -> bool:
        on_scale = word in _GRADES and any(re.fullmatch(_GRADES[word], other) for other in words)
        return on_scale or (word in _GRADES and len(column.counts) == len(words) == 2)

    return marks + [
        word
        for word, plain in zip(column.words, words, strict=True)
        if _MISSING.fullmatch(plain) and not is_grade(plain)
    ]


def blank_out(column: Column, values: Collection[Value], meaning: str) -> None:
    """With a warning that counts them, and the blanks that were already written as words."""
    values = set(values)
    rows = [row for row, value in enumerate(column.values) if value in values and column.cells[row]]
    if rows:
        counts = Counter(column.cells[row][:40] for row in rows).most_common(5)
        warnings.warn(
            f"the column {column.name!r} has {len(rows)} cells {meaning}: "
            f"{', '.join(f'{count} of {cell!r}' for cell, count in counts)} "
            f"({places(column.table, rows)})",
            stacklevel=2,
        )
        column.replace(dict.fromkeys(values))


def merge_spellings(column: Column) -> None:
    """Such as "Y" and "Yes", or "non-toxic" and "nontoxic". The commonest spelling stays."""
    yes_or_no = len(column.counts) > 2 and None not in map(answer, column.counts)
    groups = defaultdict[object, list[Value]](list)
    for value, _ in column.counts.most_common():
        plain = stem(value) if isinstance(value, str) else value
        groups[answer(value) if yes_or_no else plain].append(value)
    if yes_or_no:  # the two classes are both words, or both numbers
        in_words = all(any(isinstance(v, str) for v in group) for group in groups.values())
        for group in groups.values():
            group.sort(key=lambda value: isinstance(value, str) != in_words)
    merged = [group for group in groups.values() if len(group) > 1]
    for group in merged[:5]:
        spellings = listed(map(class_name, group))
        warnings.warn(f"in the column {column.name!r}, {spellings} are one class", stacklevel=2)
    column.replace({value: group[0] for group in merged for value in group})


def class_name(value: Value) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
