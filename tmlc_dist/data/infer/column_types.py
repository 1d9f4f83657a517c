"""Choosing the encoder of each non-numeric column, or excluding the column."""

import re
from collections import Counter
from collections.abc import Callable

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.encoders.base import ColumnEncoder, detect_encoder, get_encoder_types
from tmlc_dist.data.encoders.category import (
    MAX_DENSE_LEVELS,
    CategoryEncoder,
    SparseCategoryEncoder,
    count_column_values,
    count_values,
    is_code_column,
)
from tmlc_dist.data.encoders.date import DateEncoder
from tmlc_dist.data.encoders.text import is_prose
from tmlc_dist.data.formats.table import ColumnBatches, Table
from tmlc_dist.data.infer.code_columns import find_code_candidates
from tmlc_dist.data.names import REMARK, TEXT_NAME, filter_by_role, format_list, match_patterns, normalize_name
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS, has_words_beside_numbers, is_number
from tmlc_dist.errors import DataError

_MIN_SAMPLE_COUNT = 20
_SAMPLE_SIZE = 1000
_MAX_LATE_COLUMNS = 32  # columns with empty first rows that are searched for a sample, in one pass each
# A version or an IP address, but no number with thousands separators.
_DOTTED_CODE = re.compile(r"(?!\d{1,3}(\.\d{3})+$)\d+(\.\d+){2,}")
_ID_LIKE_REASON = "names that hardly repeat, as ids do"


def infer_column_types(
    annotated: AnnotatedTable, columns: list[str], options: ReadOptions, schema: Schema | None
) -> dict[str, ColumnEncoder]:
    """Return an unfitted encoder for each non-numeric column. Unusable columns are added to `annotated.ignored`."""
    table, spec = annotated.table, annotated.spec
    type_patterns = [
        *spec.typed_patterns.items(),
        ("categories", list(options.categories)),
        ("text", list(options.text)),
    ]
    explicit = {column: key for key, patterns in type_patterns for column in match_patterns(patterns, columns)}
    # A model's encoder applies as stored, even where a new fit would choose another.
    stored = {e.column: e for view in schema or () for e in view.encoders if e.spec_key and e.column in columns}
    remaining = [column for column in columns if column not in stored]
    encoders = _detect_encoders(table, [c for c in remaining if c not in explicit])
    codes = find_code_candidates(annotated, columns, schema)
    candidates = codes | table.untyped_columns
    undecided = [
        c
        for c in remaining
        if c not in explicit and c not in encoders and (table.kinds[c] != "number" or c in candidates)
    ]
    explicit = {column: key for column, key in explicit.items() if column not in stored}
    counted = [c for c in undecided if table.kinds[c] != "other"] + [c for c in explicit if explicit[c] == "categories"]
    counts = count_column_values(table, counted)
    types = explicit | {c: _infer_column_type(annotated, c, counts.get(c, Counter()), c in codes) for c in undecided}
    unusable = {column: reason for column, reason in types.items() if reason not in spec.typed_patterns}
    for column, reason in unusable.items():
        if len(unusable) < len(columns) and annotated.exclude_columns([column]):
            annotated.notes.append(f"Left out {column!r}: it holds {reason}. --text or --category makes it a feature.")
            if reason == _ID_LIKE_REASON:
                annotated.excluded_ids.append(column)
        elif table.kinds[column] == "other":
            raise DataError(
                f"{table.name}: column {column!r} holds {reason}. Convert it to numbers or text, or --ignore it."
            )
        else:
            types[column] = "text"
    type_by_key = {encoder_type.spec_key: encoder_type for encoder_type in get_encoder_types().values()}
    for column, key in types.items():
        if key == "categories":
            encoders[column] = _create_category_encoder(annotated, column, counts[column])
        elif key in type_by_key:
            encoders[column] = type_by_key[key](column)
    dialect = annotated.get_dialect(options)
    inspected = {c: encoder.inspect_column(ColumnBatches(table, c), dialect) for c, encoder in encoders.items()}
    return inspected | {c: encoder.adapt_format(ColumnBatches(table, c), dialect) for c, encoder in stored.items()}


def _detect_encoders(table: Table, columns: list[str]) -> dict[str, ColumnEncoder]:
    """Offer the first cells of each non-numeric column to the registered encoders, before the general rules apply."""
    if not (columns := [c for c in columns if table.kinds[c] != "number" or c in table.untyped_columns]):
        return {}
    sample = next(table.read_batches(columns, 0, table.n_rows, _SAMPLE_SIZE, set(columns)))
    for column in [c for c in columns if c in table.untyped_columns and table.is_parsed][:_MAX_LATE_COLUMNS]:
        sample[column] = next(filter(count_values, ColumnBatches(table, column)), sample[column])
    # A declared category stays one, unless it holds dates: those of new rows would all be unknown levels.
    declared = {c for c in columns if table.kinds[c] == "category" or c in table.categorical_columns}
    detected = {c: (DateEncoder.detect_column if c in declared else detect_encoder)(c, sample[c]) for c in columns}
    return {column: encoder for column, encoder in detected.items() if encoder}


def _create_category_encoder(annotated: AnnotatedTable, column: str, levels: Counter[str]) -> CategoryEncoder:
    if len(levels) > MAX_DENSE_LEVELS:
        return SparseCategoryEncoder(column)
    variant_counts = Counter(map(normalize_name, levels))
    if variants := [level for level in levels if variant_counts[normalize_name(level)] > 1]:
        annotated.notes.append(
            f"In {column!r}, these are separate categories, though they differ only in case: {format_list(variants)}."
        )
    return CategoryEncoder(column, tuple(sorted(levels)) or ("",))


def _infer_column_type(annotated: AnnotatedTable, column: str, counts: Counter[str], is_code_candidate: bool) -> str:
    """Return "numbers", "categories" or "text", or else a description of why the column is not a feature."""
    table, row_count, distinct_count = annotated.table, counts.total(), len(counts)
    if table.kinds[column] == "other":
        return "binary or nested values"
    values = [value for value in counts if value not in NUMERIC_MISSING_TOKENS]
    sample = values[:_SAMPLE_SIZE]

    def matches_majority(predicate: Callable[[str], object]) -> bool:
        return 2 * sum(bool(predicate(value)) for value in sample) > len(sample)

    is_numeric = matches_majority(is_number) and not matches_majority(_DOTTED_CODE.fullmatch)
    is_declared = is_code_candidate and column in table.categorical_columns
    if has_words_beside_numbers(counts) and is_numeric:
        return "categories"
    if is_code_candidate and not is_declared and not is_code_column(counts) and is_numeric:
        return "numbers"
    is_unpadded = is_numeric and not any(re.fullmatch(r"0\d+", value) for value in values)
    if table.kinds[column] != "category" and not is_declared and (is_unpadded or not values):
        return "numbers"
    has_sentences, has_many_values = is_prose(values), distinct_count > MAX_DENSE_LEVELS
    is_informative = distinct_count >= _MIN_SAMPLE_COUNT and (2 * row_count > table.n_rows or has_many_values)
    is_remark = filter_by_role(REMARK, [column]) and column not in annotated.requested_features
    if is_remark and not (has_sentences and is_informative):
        return "remarks"
    # Repeated phrases are category names, unless they are too long for that.
    is_mostly_unique = 2 * distinct_count > row_count
    is_varied = is_mostly_unique or distinct_count > max(_MIN_SAMPLE_COUNT, row_count / 20)
    if is_prose(values, 8) or (has_sentences and is_varied):
        return "text"
    has_phrases = matches_majority(lambda value: " " in value or not value.isascii())
    resembles_text = has_sentences or (has_phrases and distinct_count > _MIN_SAMPLE_COUNT) or is_mostly_unique
    if filter_by_role(TEXT_NAME, [column]) and resembles_text:
        return "text"
    if row_count >= _MIN_SAMPLE_COUNT and distinct_count > 0.8 * row_count:
        return "text" if has_phrases else _ID_LIKE_REASON
    return "text" if has_many_values and has_phrases else "categories"
