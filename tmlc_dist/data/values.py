"""Parsing and normalization of text cells as numbers, categories, labels and ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.names import format_list, normalize_name
from tmlc_dist.data.spec import DatasetOptions
from tmlc_dist.data.validation import RowDescriber, get_missing_mask
from tmlc_dist.errors import DataError

MAX_SCALE_LEVELS = 20
_BOOLEAN_WORDS = ("yes", "no", "y", "n", "true", "false")
_CLINICAL_PLACEHOLDERS = (
    "Not Available",
    "Not Applicable",
    "Not Evaluated",
    "Not Reported",
    "Unknown",
    "Discrepancy",
    "Pending",
)
_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")


def _expand_letter_cases(*words: str) -> frozenset[str]:
    return frozenset(
        convert_case(word) for word in words for convert_case in (str, str.lower, str.upper, str.capitalize)
    )


# "Na" is excluded, because it is the symbol of sodium.
MISSING_TOKENS = _expand_letter_cases(
    "N/A", "N.A.", "NaN", "NULL", *(f"[{words}]" for words in _CLINICAL_PLACEHOLDERS)
).union(("", "NA", "na", "<NA>", "?", "--", "'--", "\\N"), _SPREADSHEET_ERRORS)
# Missing in a numeric column, but valid as a class or category.
NUMERIC_MISSING_TOKENS = MISSING_TOKENS | _expand_letter_cases(
    "None", "-", "–", ".", "Unknown", "Missing", *_CLINICAL_PLACEHOLDERS[:4]
)
is_number = re.compile(r"[+\-−]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?|true|false", re.IGNORECASE).fullmatch
_NUMBER_REPLACEMENTS = {"(?i)^true$": "1", "(?i)^false$": "0", "^−": "-", r"^\+": ""}
# Matches 7, 7.0 and NumPy's 7.000000000000000000e+00, but not 007.
_INTEGER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,17}))(?:[.,]0{1,2}|\.0*)?|-?[0-9]\.[0-9]{3,}e\+(?:0[0-9]|1[0-4])")


def _parse_integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    if match is None:
        return None
    if match[1] is not None:
        return int(match[1])
    return int(float(text)) if float(text).is_integer() else None


def normalize_token(value: Any) -> str | None:
    """Return the canonical string of a category or text `value` ("3" for 3, 3.0 or " 3"), or None if it is missing."""
    text = "" if value is None else unicodedata.normalize("NFKC", str(value)).strip()
    if text in MISSING_TOKENS:
        return None
    if len(text) < 6 and text.lower() in ("true", "false"):
        return text.title()
    return text if (integer := _parse_integer(text)) is None else str(integer)


def has_words_beside_numbers(counts: Mapping[str, int]) -> bool:
    """Return whether a few numbers and a recurring word form a scale, such as 1, 2, "more". A typo does not recur."""
    word_counts = [n for value, n in counts.items() if value not in NUMERIC_MISSING_TOKENS and not is_number(value)]
    return len(counts) <= MAX_SCALE_LEVELS and max(word_counts, default=0) >= 3


def parse_numbers(cells: pa.Array, column: str, describe_row: RowDescriber, decimal: str = ".") -> pa.Array:
    """Parse the strings `cells` as float64. Accepts padding, TRUE and FALSE, and the Unicode minus sign."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    text = pc.if_else(pc.is_in(text, pa.array(NUMERIC_MISSING_TOKENS, text.type)), None, text)
    for pattern, replacement in _NUMBER_REPLACEMENTS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    separator = re.escape(decimal)
    valid = pc.match_substring_regex(
        text, rf"(?i)^-?((\d+{separator}?\d*|{separator}\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
    )
    if (row := pc.index(valid, False).as_py()) >= 0:
        raise DataError(
            f"{describe_row(row)}, column {column!r}: {cells[row].as_py().strip()[:60]!r} is text, not a number "
            f"with the decimal mark {decimal!r} (--decimal) and no unit or thousands separator. Correct the cell or "
            "empty it. For training, the column can also be a --category, or be left out with --ignore."
        )
    return pc.replace_substring(text, ",", ".").cast(pa.float64())


def parse_key_column(cells: pa.Array) -> np.ndarray:
    """Parse labels or ids: as integers if every non-missing cell is one, and otherwise as strings."""
    cells = pc.utf8_trim_whitespace(cells).fill_null("")
    if pc.all(pc.match_substring_regex(cells, "^(0|-?[1-9][0-9]{0,17})$")).as_py():  # vectorized fast path
        return np.array(cells.cast(pa.int64()))
    encoded = pc.dictionary_encode(cells)
    tokens = encoded.dictionary.to_pylist()
    present = [token for token in tokens if token not in MISSING_TOKENS and token != "None"]
    if present and all(_parse_integer(token) is not None for token in present):
        values = np.array(
            [_parse_integer(token) for token in tokens], np.int64 if len(present) == len(tokens) else object
        )
    else:
        values = np.array([token or None for token in tokens], object)
    return values[encoded.indices.to_numpy()]


def unify_key_types(columns: list[np.ndarray]) -> list[np.ndarray]:
    """Convert integer `columns` to strings if another holds strings, since one file's keys may all be digits."""
    if len(columns) < 2:
        return columns
    is_string_flags = {
        isinstance(value, str) for column in columns for value in column[~get_missing_mask(column)][:1].tolist()
    }
    if len(is_string_flags) < 2:
        return [column.astype(object) if True in is_string_flags else column for column in columns]
    return [
        np.array([v if isinstance(v, str) else normalize_token(v) for v in column.tolist()], object)
        for column in columns
    ]


def normalize_labels(
    columns: list[np.ndarray], options: DatasetOptions, is_final: bool, notes: list[str]
) -> list[np.ndarray]:
    """Replace tokens such as NA in the label `columns` by None, and give each class its most frequent spelling.

    If `is_final`, as for labels passed in Python, only `options.missing_labels` are replaced.
    """
    columns, missing_labels = unify_key_types(columns), set(options.missing_labels)
    if not missing_labels and (
        (is_final and all(c.dtype.kind != "O" for c in columns)) or all(c.dtype.kind not in "OU" for c in columns)
    ):
        return columns
    counts = Counter(label for column in columns for label in column.tolist())
    verbatim = (set(counts) if is_final or "*" in options.keep_labels else set(options.keep_labels)) - missing_labels
    missing = [
        v
        for v in counts
        if v not in verbatim
        and (v in MISSING_TOKENS or str(v) in missing_labels or normalize_token(v) in missing_labels)
    ]
    replacements: dict[Any, Any] = dict.fromkeys(missing)
    canonical_by_key: dict[str, str] = {}
    for label, _ in counts.most_common():
        if isinstance(label, str) and label not in replacements and label not in verbatim:
            canonical = canonical_by_key.setdefault(normalize_name(normalize_token(label) or label).rstrip("."), label)
            if canonical != label and len(canonical) == len(label) == 1:
                raise DataError(
                    f"The labels {canonical!r} and {label!r} differ only in case. Use one spelling if they are one "
                    "class, or pass --keep-label '*' if they are two."
                )
            if canonical != label:
                replacements[label] = canonical
                notes.append(f"The label {label!r} is read as {canonical!r} (--keep-label keeps it apart).")
    if tokens := [token for token in missing if token != ""]:
        notes.append(f"As a label, {format_list(tokens)} means that there is none (--keep-label makes it a class).")
    if replacements:
        columns = [
            np.array([replacements.get(label, label) for label in column.tolist()], object) for column in columns
        ]
    # NumPy sorts and compares fixed-width strings much faster than Python strings.
    all_strings = all(isinstance(replacements.get(label, label), str) for label in counts)
    return [column.astype(str) for column in columns] if all_strings else columns


def is_row_counter(ids: np.ndarray) -> bool:
    """Return whether `ids` are consecutive integers from 0 or 1."""
    return ids.dtype.kind in "iu" and ids[0] in (0, 1) and bool((np.diff(ids) == 1).all())


def normalize_id(value: object) -> str:
    """Normalize what R and spreadsheets alter in an id: case, dashes, dots, leading zeros, and an X before a digit."""
    return re.sub(r"^x(?=\d)", "", re.sub("[-. ]", "_", normalize_name(str(value)))).lstrip("0")


def is_recoding(labels: Sequence[Any], codes: Sequence[Any]) -> bool:
    """Return whether `codes` and `labels` correspond one to one on the labelled rows."""
    pairs = {pair for pair in zip(labels, codes, strict=False) if pair[0] is not None}
    return 0 < len(pairs) == len({label for label, _ in pairs}) == len({code for _, code in pairs})


def is_label_marker(column: str, label_name: str, pairs: set[tuple[object, object]]) -> bool:
    """Whether a column that maps one to one to two classes is an attribute of its own, such as smoker = Yes or No.

    A recoding has digits for values, spells or abbreviates the classes, or is named after the label or a class.
    """
    words = [(normalize_name(str(label)), normalize_name(str(code).strip("'"))) for label, code in pairs]
    names = {normalize_name(label_name), *(label for label, _ in words)}
    if len(words) != 2 or any(name in re.findall(r"[^\W_]+", normalize_name(column)) for name in names):
        return False
    if any(is_number(code) and code not in _BOOLEAN_WORDS for _, code in words):
        return False
    if all(label.startswith(code) or code.startswith(label) for label, code in words):
        return False
    # Words beside numeric or boolean labels are the names of the classes, unless they are yes and no.
    has_named_classes = not all(is_number(label) or label in _BOOLEAN_WORDS for label, _ in words)
    return has_named_classes or all(code in _BOOLEAN_WORDS for _, code in words)
