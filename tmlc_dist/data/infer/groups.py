"""Inference of the group: the column that identifies dependent rows, such as the samples of one patient."""

from collections.abc import Iterable, Iterator

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable, slice_id_tokens
from tmlc_dist.data.encoders.base import factorize_strings
from tmlc_dist.data.encoders.text import is_prose
from tmlc_dist.data.infer.ids import (
    compute_distinct_ratio,
    filter_id_candidates,
    get_distinct_values,
    select_outer_columns,
)
from tmlc_dist.data.infer.labels import encode_keys, encode_row_labels
from tmlc_dist.data.names import (
    GROUP,
    ID,
    LABEL,
    OTHER_ID,
    POSSIBLE_GROUP,
    filter_by_role,
    match_patterns,
    normalize_name,
)
from tmlc_dist.data.values import is_number, normalize_token
from tmlc_dist.errors import DataError

# With fewer distinct values, a column is more likely a category than a list of entities.
MIN_ENTITY_COUNT = 10
_MIN_CODE_COUNT = 4  # the same bound for ids, and for codes such as M12
_MIN_PATH_GROUPS_PER_CLASS = 8  # fewer prefixes, such as train/cat/IMG, come from the split and the camera
_MIN_SLICE_GROUP_COUNT = 6  # and for a part of an id
_BOOLEAN_WORDS = {"yes", "no", "y", "n", "true", "false", "0", "1", "none"}
_SAMPLE_ROW_COUNT = 4096
_SLICE_SAMPLE_ROW_COUNT = 20_000
_TOKEN_SLICES = ("[:-1]", "[:-2]", "[:-3]", "[:1]", "[1:]")
_MAX_ROWS_PER_ENTITY = 20  # with more rows per value, a column may be a category that determines the class
_MIN_EXPECTED_MISMATCHES = 5  # with fewer, observing none is no evidence
_MAX_MISMATCH_RATIO = 0.05  # observed / expected mismatches; allows for mislabelled rows


def infer_group_by_name(annotated: AnnotatedTable) -> None:
    """Set the group to a column of repeated ids whose name matches `GROUP`."""
    for column in _find_repeated_ids(annotated, filter_by_role(GROUP, annotated.get_role_candidates())):
        if column.isalpha() and _normalize_values(get_distinct_values(annotated, column)) <= _BOOLEAN_WORDS:
            annotated.explicit_features.add(column)  # a yes/no column named `donor` is a feature
        elif annotated.group or "group" in annotated.fixed_roles:
            annotated.exclude_columns([column])
        else:
            annotated.group = column


def infer_fallback_group(tables: list[AnnotatedTable]) -> None:
    """If no table has a group, use the foreign key to the labels, or a column of ids that matches `POSSIBLE_GROUP`."""
    if any(annotated.group for annotated in tables):
        return
    keys = [t.joins_on for t in tables if t.joins_on and (t.label or filter_by_role(POSSIBLE_GROUP, [t.joins_on]))]
    for annotated in _filter_groupable(tables):
        foreign_keys = match_patterns(keys, annotated.table.kinds)
        annotated.group = next((key for key in foreign_keys if compute_distinct_ratio(annotated, key) < 1), None)
        for column in _find_repeated_ids(annotated, filter_by_role(POSSIBLE_GROUP, annotated.get_role_candidates())):
            is_available = not annotated.group and column not in annotated.requested_features
            if is_available and are_entity_ids(get_distinct_values(annotated, column)):
                _set_group(annotated, column, f"{column!r} is taken as the group, and is no feature")


def infer_group_from_ids(tables: list[AnnotatedTable], label_table: AnnotatedTable) -> None:
    """If no table has a group, use an excluded id column that repeats, or the shared part of ids such as P3_rep2.

    Among several, the one that explains most of the label wins, and then the one with the most groups.
    """
    if any(annotated.group for annotated in tables):
        return
    candidates = [
        (score, annotated, column)
        for annotated in sorted(_filter_groupable(tables), key=lambda annotated: annotated is not label_table)
        for score, column in _score_group_candidates(annotated, label_table)
    ]
    if candidates:
        _, annotated, column = max(candidates, key=lambda candidate: candidate[0])
        is_slice = column.endswith(_TOKEN_SLICES)
        subject = "Ids that differ in one part, as replicates do," if is_slice else "Rows with the same id"
        example = next(filter(None, annotated.get_values(column).tolist()))
        _set_group(annotated, column, f"{subject} form a group, such as {example!r}")
        annotated.ignored = [ignored for ignored in annotated.ignored if ignored != column]


def _score_group_candidates(
    annotated: AnnotatedTable, label_table: AnnotatedTable
) -> Iterator[tuple[tuple[float, int], str]]:
    """Yield ((explained mismatches, group count), column) for each id column or slice of one that can be a group."""
    table = annotated.table
    named_ids = [column for role in (ID, GROUP, OTHER_ID) for column in filter_by_role(role, annotated.ignored)]
    named_ids = [c for c in named_ids if table.kinds[c] in ("number", "text", "category")]
    named_ids = [column for column in named_ids if not filter_by_role(LABEL, [column])]
    features = {column for view_columns in annotated.views.values() for column in view_columns}
    named_ids += [c for c in match_patterns(["group"], annotated.get_role_candidates()) if c not in features]
    table.register_columns(named_ids := annotated.filter_non_fractional(named_ids))
    columns = filter_id_candidates(annotated, named_ids) + annotated.excluded_ids
    if annotated.id and annotated.get_values(annotated.id).dtype.kind in "OU":
        columns.append(annotated.id)
    if not columns:
        return
    classes = encode_row_labels(annotated, label_table)
    sample = np.random.default_rng(0).permutation(len(classes))[:_SLICE_SAMPLE_ROW_COUNT]
    for column in dict.fromkeys(columns):
        values = annotated.get_values(column)
        if column != annotated.id and (score := _score_groups(encode_keys(values.tolist()), classes, _MIN_CODE_COUNT)):
            yield score, column
        min_per_class = _MIN_PATH_GROUPS_PER_CLASS if annotated.image_columns and column == annotated.id else 2
        for token_slice in _TOKEN_SLICES if values.dtype.kind in "OU" else ():
            groups = encode_keys(slice_id_tokens(values[sample], token_slice).tolist())
            # A shared part may be a mere prefix such as a plate number, so it must also predict the class.
            if (score := _score_groups(groups, classes[sample], _MIN_SLICE_GROUP_COUNT, min_per_class)) and score[0]:
                yield (score[0] * len(classes) / len(sample), score[1]), column + token_slice


def _score_groups(
    groups: np.ndarray, classes: np.ndarray, min_group_count: int, min_per_class: int = 2
) -> tuple[float, int] | None:
    """Return the class mismatches that `groups` explain (0 unless significant) and the group count.

    Return None if no value repeats, or if no split could keep the groups whole: there are fewer than
    `min_group_count`, or most rows belong to a class with fewer than `min_per_class`.
    """
    valid = (groups >= 0) & (classes >= 0)
    groups, classes = groups[valid], classes[valid]
    if not min_group_count <= (group_count := len(np.unique(groups))) < len(groups):
        return None
    class_count = classes.max() + 1
    groups_per_class = np.bincount(np.unique(groups * class_count + classes) % class_count)
    if 2 * np.count_nonzero(groups_per_class[classes] >= min_per_class) <= len(classes):
        return None
    expected, observed = count_class_mismatches(groups, classes)
    # Under independence the standard deviation of `observed` is about 0.7 sqrt(expected) at most.
    is_significant = expected - observed >= max(2.5 * np.sqrt(expected), 0.25 * expected)
    return (expected - observed if is_significant else 0.0), group_count


def count_class_mismatches(groups: np.ndarray, classes: np.ndarray) -> tuple[float, float]:
    """Return the class mismatches within groups that independence predicts, and those observed.

    A group of n rows contributes n times the Gini impurity of its classes. If the class is independent of the group,
    the expectation of that is n - 1 times the impurity of all rows.
    """
    class_sizes, group_sizes = np.bincount(classes), np.bincount(groups)
    cells, cell_sizes = np.unique(groups * len(class_sizes) + classes, return_counts=True)
    expected = (len(groups) - np.count_nonzero(group_sizes)) * (1 - np.square(class_sizes / len(classes)).sum())
    return float(expected), float(len(groups) - (cell_sizes**2 / group_sizes[cells // len(class_sizes)]).sum())


def are_entity_ids(values: Iterable[object]) -> bool:
    """Whether `values` are numbers or codes such as M12, or are too many to be categories such as cat and dog."""
    words = _normalize_values(values) - _BOOLEAN_WORDS
    return len(words) >= MIN_ENTITY_COUNT or (len(words) > 1 and all(map(_has_digit, words)))


def check_group_leakage(tables: list[AnnotatedTable], label_table: AnnotatedTable, has_flags: bool = True) -> None:
    """If no table has a group, add a note for each remaining column whose values repeat like entity ids.

    A model could memorize a categorical feature whose every value has one class, so that raises DataError. Without
    `has_flags`, as in the estimator, it becomes the group and stays a feature, and no other column gets a note.
    """
    for annotated in _filter_groupable(tables):
        if not any(other.group for other in tables):
            _check_table_group_leakage(annotated, label_table, has_flags)


def _check_table_group_leakage(annotated: AnnotatedTable, label_table: AnnotatedTable, has_flags: bool) -> None:
    table = annotated.table
    candidates = [column for column in annotated.get_role_candidates() if not filter_by_role(LABEL, [column])]
    numeric = [column for column in select_outer_columns(candidates) if table.kinds[column] == "number"] * has_flags
    columns = [column for column in candidates if table.kinds[column] in ("text", "category")]
    encoders = (encoder for view in annotated.views for encoder in view.encoders)
    parsed = {encoder.column for encoder in encoders if encoder.detection_priority}  # such as dates and amounts
    columns = [column for column in columns if column not in parsed]
    columns = [c for c in columns + annotated.filter_non_fractional(numeric) if c not in annotated.requested_features]
    if not columns:
        return
    batch = next(table.read_batches(columns, 0, table.n_rows, _SAMPLE_ROW_COUNT, set(columns)))
    classes = encode_row_labels(annotated, label_table)
    features = {column for view_columns in annotated.views.values() for column in view_columns}
    for column in columns:
        words, codes = factorize_strings(batch[column])
        if len(words) < _MIN_CODE_COUNT:  # avoids a loop over the rows for each of thousands of genotype columns
            continue
        rows = np.flatnonzero(np.array([bool(word) for word in words])[codes] & (classes[: len(codes)] >= 0))
        values = {words[code] or "" for code in codes[rows]}
        is_numeric = all(map(is_number, values))
        is_code = not is_numeric and all(map(_has_digit, values))
        if not (_MIN_CODE_COUNT if is_code else MIN_ENTITY_COUNT) <= len(values) < len(rows) or is_prose(values):
            continue
        subject = f"{table.name}: the values of {column!r} repeat"
        advice = f"If they identify individuals, such as patients or animals, pass --group {column!r}"
        expected, observed = count_class_mismatches(encode_keys(words)[codes[rows]], classes[rows])
        is_finer_than_classes = len(values) > len(np.unique(classes[rows]))
        is_pure = is_finer_than_classes and max(_MIN_EXPECTED_MISMATCHES, observed / _MAX_MISMATCH_RATIO) <= expected
        if is_pure and column in features and not is_numeric and len(rows) <= _MAX_ROWS_PER_ENTITY * len(values):
            problem = f"{subject}, and the rows of each have one class, so a model could memorize them"
            if has_flags:
                raise DataError(f"{problem}. {advice}. If the column is a true feature, pass --group none.")
            annotated.group = column
            annotated.explicit_features.add(column)
            annotated.notes.append(f"{problem}. It is also the group (`groups` changes it).")
            return
        if has_flags and (is_pure or (is_code and len(values) >= MIN_ENTITY_COUNT)):
            finding = "the rows of each have one class" if is_pure else "look like ids"
            annotated.notes.append(f"{subject}, and {finding}. {advice}.")


def _filter_groupable(tables: list[AnnotatedTable]) -> list[AnnotatedTable]:
    return [annotated for annotated in tables if not annotated.joins_on and "group" not in annotated.fixed_roles]


def _set_group(annotated: AnnotatedTable, column: str, note: str) -> None:
    annotated.group = column
    annotated.notes.append(f"{note} (--group none changes it).")


def _find_repeated_ids(annotated: AnnotatedTable, columns: list[str]) -> list[str]:
    return [c for c in filter_id_candidates(annotated, columns) if compute_distinct_ratio(annotated, c) < 1]


def _normalize_values(values: Iterable[object]) -> set[str]:
    return {normalize_name(word) for word in map(normalize_token, values) if word}


def _has_digit(word: str) -> bool:
    return any(map(str.isdigit, word))
