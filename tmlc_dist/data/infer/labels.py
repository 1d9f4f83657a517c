"""Inference of label columns by content, detection of copies of the label, and validation of the classes."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.infer.ids import MIN_EVIDENCE_ROWS, get_edge_column, select_outer_columns
from tmlc_dist.data.names import (
    ID,
    INDEX,
    OTHER_ID,
    PART_BY_ALIAS,
    filter_by_role,
    format_list,
    match_patterns,
    normalize_name,
)
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.validation import get_missing_mask
from tmlc_dist.data.values import MISSING_TOKENS, is_label_marker, is_number, is_recoding
from tmlc_dist.errors import DataError

_MAX_UNCHECKED_CLASS_COUNT = 30


def infer_labels(tables: list[AnnotatedTable], schema: Schema | None) -> None:
    for annotated in tables:
        if annotated.spec.holds == "labels":
            _infer_label_file_roles(annotated)
    names = [annotated.label for annotated in tables if annotated.label and not annotated.label.isdigit()]
    for annotated in tables:  # a label column's name has that role in every table
        for column in match_patterns(names, annotated.get_role_candidates()):
            if annotated.label or annotated.spec.label:
                annotated.exclude_columns([column])
            else:
                annotated.label = column
    if len(tables) > 1:
        for position in (-1, 0):
            _infer_shared_label(tables, position, schema)
    if not schema and (label_table := next((annotated for annotated in tables if annotated.label), None)):
        for annotated in tables:
            if not annotated.table.is_resolved and (not annotated.spec.holds or annotated.requested_features):
                _detect_label_copies(annotated, label_table)


def _infer_label_file_roles(annotated: AnnotatedTable) -> None:
    for column in annotated.get_role_candidates() if "split" not in annotated.fixed_roles else ():
        if not annotated.split and annotated.table.kinds[column] != "number":
            parts = {
                PART_BY_ALIAS.get(normalize_name(str(cell))) for cell in set(annotated.get_values(column).tolist())
            }
            annotated.split = column if parts - {"validation"} == {"train", "test"} else None
    if not annotated.label and "label" not in annotated.fixed_roles:
        candidates = annotated.get_role_candidates()
        id_columns = [column for role in (ID, INDEX, OTHER_ID) for column in filter_by_role(role, candidates)]
        candidates = [column for column in candidates if column not in id_columns] or candidates
        if len(candidates) != 1:
            problem = (
                f"any of {format_list(candidates)} could be the label"
                if candidates
                else "no column is left for the label"
            )
            raise DataError(f"{annotated.table.name}: {problem}. Name one with --label.")
        annotated.label = candidates[0]


def _map_samples_to_values(annotated: AnnotatedTable, column: str, by_id: bool) -> dict[object, str | None]:
    values = [None if value is None else str(value) for value in annotated.get_values(column).tolist()]
    ids = map(str, annotated.get_values(annotated.id).tolist()) if annotated.id and by_id else range(len(values))
    return dict(zip(ids, values, strict=True))


def get_row_labels(annotated: AnnotatedTable, label_table: AnnotatedTable) -> list[object]:
    """Return each row's label or None: from `annotated` if it has labels, or else by sample from `label_table`."""
    if annotated.label:
        return list(annotated.get_values(annotated.label).tolist())
    by_id = bool(annotated.id and label_table.id)
    label_by_sample = _map_samples_to_values(label_table, label_table.label or "", by_id)
    samples = map(str, annotated.get_values(annotated.id or "").tolist()) if by_id else range(annotated.table.n_rows)
    return [label_by_sample.get(sample) for sample in samples]


def encode_keys(values: Sequence[object]) -> np.ndarray:
    """Return an integer code for each label or id, in order of first occurrence, and -1 where it is missing."""
    distinct = list(dict.fromkeys(values))
    is_missing = get_missing_mask(np.fromiter(distinct, object, len(distinct)))
    present = (v for v, missing in zip(distinct, is_missing, strict=True) if not missing and v not in MISSING_TOKENS)
    codes = {value: code for code, value in enumerate(present)}
    return np.fromiter((codes.get(value, -1) for value in values), np.int64, len(values))


def encode_row_labels(annotated: AnnotatedTable, label_table: AnnotatedTable) -> np.ndarray:
    return encode_keys(get_row_labels(annotated, label_table))


def reject_continuous_labels(name: str, labels: np.ndarray) -> None:
    """Raise DataError if the training `labels` repeat too rarely to be classes, as measurements and ids do."""
    counts = Counter(labels.tolist())
    sizes = np.array(list(counts.values()))
    if len(sizes) <= _MAX_UNCHECKED_CLASS_COUNT:
        return
    singleton_count = np.count_nonzero(sizes == 1)
    texts = [str(label) for label in counts]
    integers = [int(text.removesuffix(".0")) for text in texts if re.fullmatch(r"-?\d+(\.0)?", text)]
    are_class_indices = len(integers) == len(texts) and max(integers) - min(integers) < 2 * len(integers)
    if all(map(is_number, texts)) and not are_class_indices:
        # Long-tailed classes have a large head. A rounded measurement has none, and many values that occur once.
        is_fractional = any(re.search(r"[.,]\d*[1-9]", text) for text in texts)
        is_sparse = len(sizes) > max(50, len(labels) / 4) and singleton_count > len(sizes) / 4
        is_flat = sizes.max() < (0.05 if is_fractional else 0.02) * len(labels)
        is_continuous = singleton_count > len(labels) / 2 or (is_flat and (is_fractional or is_sparse))
    else:  # a long tail may consist of single rows, but it also has a head
        is_continuous = singleton_count > 0.9 * len(labels) and sizes.max() <= 3
    if is_continuous:
        raise DataError(
            f"Unknown label type: continuous. {name} has {len(sizes):,} distinct labels in {len(labels):,} rows, such "
            f"as {format_list(texts, 3)}, so they are measurements or ids, not classes. Bin the values into classes, "
            "or name another column with --label."
        )


def _infer_shared_label(tables: list[AnnotatedTable], position: int, schema: Schema | None) -> None:
    """If every table repeats the same classes in the column at `position` (0 or -1), that is the label or a copy."""
    known_label = next(((annotated, annotated.label) for annotated in tables if annotated.label), None)
    unlabelled = [annotated for annotated in tables if not annotated.label and annotated.spec.holds is None]
    edges = [
        (annotated, column) for annotated in unlabelled if (column := get_edge_column(annotated, position, schema))
    ]
    if (
        not edges
        or len(edges) < len(unlabelled)
        or len(edges) + bool(known_label) < 2
        or any(edge_table.spec.label for edge_table in unlabelled)
    ):
        return
    by_id = all(annotated.id for annotated in tables)
    reference = _map_samples_to_values(*(known_label or edges[0]), by_id)
    # In prediction, few rows are no evidence, but the model's widths have shown that the column is no feature.
    if not (1 < len(set(reference.values())) < len(reference) or (schema and position == -1)):
        return
    if not known_label and any(
        "label" in edge_table.fixed_roles
        or (
            edge_table.table.kinds[column] != "number"
            and edge_table.table.has_names
            and len(edge_table.get_unassigned_columns()) < 2
        )
        for edge_table, column in edges
    ):
        return
    for annotated, column in edges:
        values = _map_samples_to_values(annotated, column, by_id)
        pairs = Counter((values[sample], reference[sample]) for sample in values.keys() & reference.keys())
        mismatch_count = sum(count for (value, label), count in pairs.items() if value != label)
        # Up to 10% of mismatches are taken for labelling errors, which the join reports.
        if not pairs or mismatch_count > 0.1 * (pairs.total() - max(pairs.values())):
            if known_label and len(edges) > 1 and all(_is_label_recoding(*edge, reference, by_id) for edge in edges):
                for edge_table, copy in edges:
                    _exclude_label_copies(edge_table, [copy])
            return
    for annotated, column in edges:
        if known_label and column in annotated.requested_features:
            _exclude_label_copies(annotated, [column])
        else:
            annotated.label = column
            annotated.notes.append(
                f"The {'last' if position else 'first'} column is the same in every table, so it is the label."
            )


def _is_label_recoding(
    annotated: AnnotatedTable, column: str, reference: dict[object, str | None], by_id: bool
) -> bool:
    values = _map_samples_to_values(annotated, column, by_id)
    return is_recoding([reference.get(sample) for sample in values], list(values.values()))


def _exclude_label_copies(annotated: AnnotatedTable, copies: list[str]) -> None:
    if excluded := annotated.exclude_columns(copies):
        annotated.notes.append(
            f"Left out {format_list(excluded)}: a recoding of the label. Name a column in --view to keep it."
        )
    if kept := [column for column in copies if column not in excluded]:
        annotated.notes.append(
            f"Suspicious: {format_list(kept)} matches the label exactly. It is a feature, as requested."
        )


def _detect_label_copies(annotated: AnnotatedTable, label_table: AnnotatedTable) -> None:
    """Exclude columns that map one to one to the classes, or are named after the label and constant in each class."""
    table, candidates = annotated.table, annotated.get_unassigned_columns()
    label_pattern = re.compile(
        rf".*(label|one_?hot).*|(class|target|{re.escape(normalize_name(label_table.label or ''))})[_. -].+"
    )
    named_copies = [
        column
        for column in filter_by_role(label_pattern, candidates)
        if table.kinds[column] != "other" and not (table.in_memory and table.kinds[column] == "vector")
    ]
    if "vector" in table.kinds.values():  # scalar columns beside vectors are features only if requested
        candidates = [column for column in candidates if column in annotated.requested_features]
    outer_columns = [
        column for column in select_outer_columns(candidates) if table.kinds[column] not in ("vector", "other")
    ]
    suspects = named_copies + (
        annotated.filter_non_fractional(outer_columns) if table.n_rows >= MIN_EVIDENCE_ROWS else []
    )
    if not suspects:
        return
    labels = get_row_labels(annotated, label_table)
    labelled_count = len(labels) - labels.count(None)
    if not 1 < len(set(labels) - {None}) <= labelled_count / 2:
        return
    suspects = [column for column in suspects if column in named_copies or labelled_count >= MIN_EVIDENCE_ROWS]
    pairs_by_column: dict[str, set[tuple[object, object]]] = {column: set() for column in suspects}
    start = 0
    for batch in (
        table.read_batches(list(pairs_by_column), 0, table.n_rows, 1024, set(pairs_by_column))
        if pairs_by_column
        else ()
    ):
        for column, pairs in list(pairs_by_column.items()):
            cells = batch[column]
            codes = [repr(cell) for cell in (cells if isinstance(cells, list | np.ndarray) else cells.to_pylist())]
            batch_pairs = zip(labels[start : start + len(codes)], codes, strict=True)
            pairs.update(pair for pair in batch_pairs if pair[0] is not None)
            varies_within_class = len(dict(pairs)) < len(pairs)
            if varies_within_class or (
                pairs and column not in named_copies and not is_recoding(*zip(*pairs, strict=True))
            ):
                del pairs_by_column[column]
        start += len(codes)
        if not pairs_by_column:
            break
    label_name = label_table.label or ""
    markers = [
        c for c, pairs in pairs_by_column.items() if c not in named_copies and is_label_marker(c, label_name, pairs)
    ]
    if markers:
        annotated.notes.append(
            f"Suspicious: {format_list(markers)} alone determines the label. --ignore leaves it out."
        )
    _exclude_label_copies(annotated, [column for column in pairs_by_column if column not in markers])
