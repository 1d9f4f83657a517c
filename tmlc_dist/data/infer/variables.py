"""Inference of the views, labels, ids and groups among the variables of a MATLAB or NumPy file."""

import re
from collections import Counter
from typing import Any

import numpy as np

from tmlc_dist.data.annotated_table import TOKEN_SLICE
from tmlc_dist.data.formats.matlab import flatten_vector
from tmlc_dist.data.formats.table import ConcatenatedTable, MemoryTable, Table
from tmlc_dist.data.infer.groups import are_entity_ids
from tmlc_dist.data.infer.ids import MIN_EVIDENCE_ROWS
from tmlc_dist.data.infer.variable_masks import find_mask, get_named_mask
from tmlc_dist.data.matrices import is_sparse
from tmlc_dist.data.memory_source import as_matrix
from tmlc_dist.data.names import (
    GROUP,
    ID,
    LABEL,
    MASK,
    OTHER_ID,
    PART_ORDER,
    POSSIBLE_GROUP,
    SPLIT,
    filter_by_role,
    format_list,
    generate_view_names,
    get_natural_sort_key,
    match_patterns,
    normalize_name,
    split_part_name,
)
from tmlc_dist.data.schema import Schema, View, check_schema
from tmlc_dist.data.spec import NONE, FileSpec, to_string_list
from tmlc_dist.data.splitting.predefined_split import ROW_INDEX_PATTERN, find_predefined_split
from tmlc_dist.data.validation import check_memory_available
from tmlc_dist.data.values import is_recoding
from tmlc_dist.errors import DataError

_LABEL = re.compile(rf"{LABEL.pattern}|y")
_ID = re.compile(rf"{ID.pattern}|ids")
_GROUP = re.compile(rf"({GROUP.pattern}|{POSSIBLE_GROUP.pattern})s?")
_POSSIBLE_GROUP = re.compile(rf"({POSSIBLE_GROUP.pattern})s?")
_UNLIKELY_LABEL = re.compile(r"class(es)?|.*names?")  # usually the list of class names
_SHORT_LABEL = re.compile(r"y\d+|l|labs?|lbls?")  # a fallback, used only if the value has the shape of labels
_NOT_A_VIEW = re.compile(rf"{_LABEL.pattern}|{ID.pattern}|{SPLIT.pattern}|folds|.*one_?hot.*")
_CONVENTIONAL_CELL = re.compile(r"x|data|fea|features?|views?")


def has_ids(variables: dict[str, Any], name: str | None) -> bool:
    return bool(_match_leaf_names(_ID, variables) if name is None else match_patterns([name], variables))


def merge_file_variables(files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Merge the variables of several files. A name used by more than one is prefixed by its file stem: audio.X."""
    pairs = [(stem, key) for stem, variables in files.items() for key in sorted(variables, key=get_natural_sort_key)]
    names = Counter(key for _, key in pairs)
    return {f"{stem}.{key}" if names[key] > 1 else key: files[stem][key] for stem, key in pairs}


def build_variable_table(
    name: str, variables: dict[str, Any], spec: FileSpec, schema: Schema | None, is_matlab: bool, is_multi_file: bool
) -> Table:
    """Return a table with one column per view, and columns for the labels, ids, groups, split and mask."""
    skipped = match_patterns(to_string_list(spec.ignore), variables)
    variables = {key: value for key, value in variables.items() if key not in skipped}
    parts: dict[str | None, dict[str, Any]] = {}
    for key, value in variables.items():
        base, part = split_part_name(key)
        parts.setdefault(part, {})[base or "X"] = value
    matrices = {part: keys for part, values in parts.items() if (keys := set(_find_matrix_keys(values)))}
    if "test" in matrices and "train" not in matrices and matrices["test"] <= matrices.get(None, set()):
        parts["train"], matrices["train"] = parts.pop(None) | parts.get("train", {}), matrices.pop(None)  # X, X_test
    table: Table
    if "train" in matrices and matrices.keys() & {"validation", "test"}:
        part_names = [part for part in PART_ORDER if part in matrices]
        tables = [
            _build_part_table(f"{name} ({part})", parts[part], spec, schema, is_matlab, is_multi_file)
            for part in part_names
        ]
        for part_table in tables[1:]:
            if (label := tables[0].roles["label"]) and not part_table.roles["label"]:
                part_table.columns[label], part_table.kinds[label] = (
                    np.full(part_table.n_rows, None),
                    tables[0].kinds[label],
                )
        table = ConcatenatedTable(name, tables, {"split": np.array(part_names, object)})
        table.roles, table.settings = {**table.roles, "split": "split"}, {**tables[0].settings, "split": None}
        table.notes += ("The validation rows count as training rows.",) * ("validation" in part_names)
        skipped += parts.get(None, {})
    else:
        if len(matrices) == 1 and (only_part := next(iter(matrices))):  # a file of x1_test and gt_test alone
            variables = {key: value for key, value in variables.items() if split_part_name(key)[1] != only_part}
            variables |= parts[only_part]
        table = _build_part_table(name, variables, spec, schema, is_matlab, is_multi_file)
    table.excluded += tuple(skipped)
    table.settings = {**table.settings, "ignore": skipped}
    return table


def _find_matrix_keys(variables: dict[str, Any]) -> list[str]:
    """Return the keys of possible feature matrices. A variable named like row indices counts only if fractional."""
    return [
        key
        for key, value in variables.items()
        if _contains_matrices(value)
        and not (
            ROW_INDEX_PATTERN.fullmatch(normalize_name(split_part_name(key)[0]))
            and all(is_sparse(m) or (m == m.round()).all() for m in _list_items(value))
        )
    ]


def _match_leaf_names(role: re.Pattern[str], keys: Any) -> list[str]:
    return [key for key in keys if role.fullmatch(normalize_name(key.rpartition(".")[2]))]


def _match_variables(patterns: list[str], variables: dict[str, Any]) -> list[str]:
    """Return the keys that `patterns` match, or else those they match without an affix such as `_train`."""
    base_patterns = [split_part_name(pattern)[0] for pattern in patterns]
    return match_patterns(patterns, variables) or match_patterns(base_patterns, variables)


def _list_items(value: Any) -> list[Any]:
    return list(value) if _is_cell(value) else [value]


def _is_label_array(value: Any) -> bool:
    return _try_convert_labels(value) is not None


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind in "biufc" and len(value.shape) >= 2 and 0 not in value.shape


def _is_cell(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_numeric, value)) and any(max(item.shape) > 1 for item in value)


def _contains_matrices(value: Any) -> bool:
    return any(min(item.shape) > 1 for item in _list_items(value) if _is_numeric(item))


def _build_part_table(
    name: str, variables: dict[str, Any], spec: FileSpec, schema: Schema | None, is_matlab: bool, is_multi_file: bool
) -> MemoryTable:
    label = _find_label_key(name, variables, spec.label, schema)
    labels = None if label is None else _convert_labels(f"{name}: {label!r}", variables[label])
    mask_name = next(iter(to_string_list(spec.mask)), None)
    remaining = {
        key: value for key, value in variables.items() if key not in (label, mask_name and mask_name.partition("[")[0])
    }
    ids = [
        vector
        for key in _match_leaf_names(_ID, remaining)
        if (vector := flatten_vector(remaining[key])) is not None and len(vector) > 1
    ]
    sample_count = next((len(vector) for vector in (labels, *ids) if vector is not None), None)  # None if unknown
    views, view_keys = _select_views(name, remaining, sample_count, spec)
    check_schema(tuple(View(view, 1) for view in views), name)
    views = dict(zip(views, _orient_matrices(name, views, sample_count, spec, schema), strict=True))
    check_schema(tuple(View(view, int(matrix.shape[1])) for view, matrix in views.items()), name)
    notes: list[str] = []
    mask: np.ndarray | None
    if mask_name:
        mask = get_named_mask(name, variables, mask_name, views)
    else:
        mask_name, mask = find_mask(name, remaining, views, notes, is_required=is_multi_file)
        views.pop(mask_name or "", None)
    if labels is not None:
        views = _remove_label_copies(views, labels, schema, notes)
    row_count = int(next(iter(views.values())).shape[0])
    columns = {view: as_matrix(matrix, view) for view, matrix in views.items()}
    columns |= {key: cells for key, cells in ((label, labels), (mask_name, mask)) if key}
    roles = {"label": label, "mask": mask_name}
    for role, name_pattern in (("group", _GROUP), ("id", _ID)):
        specified = getattr(spec, role)
        if role == "group" and (match := TOKEN_SLICE.fullmatch(specified or "")) and match[1] in remaining:
            roles[role] = specified
            continue
        keys = (
            match_patterns([specified, split_part_name(specified)[0]], remaining)
            if specified
            else _match_leaf_names(name_pattern, remaining)
        )
        keys = [] if specified == NONE else keys
        if specified not in (None, NONE) and not keys and (role == "id" or not schema):
            raise DataError(f"{name} has no variable {specified!r} for --{role}; it has {format_list(variables)}.")
        vectors = {
            key: vector for key in keys if key not in columns and (vector := flatten_vector(remaining[key])) is not None
        }
        matching_keys = [
            key
            for key, vector in vectors.items()
            if specified or (len(vector) == row_count and (role == "id" or _is_group(key, vector)))
        ]
        roles[role] = next(iter(matching_keys), None)
        columns |= {key: vectors[key] for key in matching_keys[:1]}
    if not spec.group and not roles["group"]:  # `infer_group_from_ids` decides, as it does for columns
        del roles["group"]
        vectors = {
            key: vector
            for key in filter_by_role(OTHER_ID, remaining)
            if (vector := flatten_vector(remaining[key])) is not None
        }
        columns = columns | {
            key: vector
            for key, vector in vectors.items()
            if len(vector) == row_count and key not in columns and not schema
        }
    remaining = {key: value for key, value in remaining.items() if key not in view_keys and key not in columns}
    test_mask, split_keys, split_notes = find_predefined_split(
        name, {} if spec.split == NONE else remaining, columns.get(roles["id"] or ""), row_count, int(is_matlab)
    )
    if test_mask is not None:
        columns["split"] = np.where(test_mask, "test", "train")
    table = MemoryTable(name, columns)
    table.roles, table.notes = roles | {"split": "split" if test_mask is not None else None}, (*notes, *split_notes)
    table.excluded = tuple(
        key for key in remaining if key not in split_keys and key != (mask_name or "").partition("[")[0]
    )
    view_spec = spec.views or {key: [key] for key in view_keys if key in views or _is_cell(variables[key])}
    table.settings = {"views": view_spec, "mask": mask_name, "split": None if test_mask is not None else NONE}
    return table


def _is_group(key: str, vector: np.ndarray) -> bool:
    """Whether `vector` repeats and, if `key` is an ambiguous name, holds entity ids."""
    values = set(vector.tolist())
    return len(values) < len(vector) and (not _match_leaf_names(_POSSIBLE_GROUP, [key]) or are_entity_ids(values))


def _remove_label_copies(
    views: dict[str, Any], labels: np.ndarray, schema: Schema | None, notes: list[str]
) -> dict[str, Any]:
    """Return `views` without any view, or first or last column of one, that is a recoding of `labels`."""

    def is_label_recoding(codes: np.ndarray | None) -> bool:
        return codes is not None and is_recoding(labels.tolist(), codes.tolist())

    class_count, kept = len(set(labels.tolist())), {}
    widths = {view.name: view.width for view in schema or ()}
    for name, matrix in views.items():
        # In prediction the model's widths decide. In training the classes must repeat, or a match is no evidence.
        is_suspect = matrix.shape[1] != widths.get(name) if schema else 1 < class_count <= len(labels) / 2
        if is_suspect and matrix.shape[0] == len(labels) and type(matrix) is np.ndarray:
            if not schema and matrix.shape[1] in (1, class_count) and is_label_recoding(_try_convert_labels(matrix)):
                notes.append(f"Left out {name!r}: a recoding of the labels.")
                continue
            for position, other_columns in ((-1, slice(-1)), (0, slice(1, None))):
                is_recoded = (schema or len(labels) >= MIN_EVIDENCE_ROWS) and is_label_recoding(matrix[:, position])
                has_extra_column = matrix.shape[1] > widths.get(name, 1)
                if has_extra_column and (is_recoded or np.array_equal(matrix[:, position], labels)):
                    matrix = matrix[:, other_columns]
                    notes.append(
                        f"Left out the {'last' if position else 'first'} column of {name!r}: it is the labels."
                    )
        kept[name] = matrix
    return kept


def _find_label_key(name: str, variables: dict[str, Any], label: str | None, schema: Schema | None) -> str | None:
    if label == NONE:
        return None
    if label is not None:
        keys = _match_variables([label], variables)
        if not keys and not schema:
            raise DataError(f"{name} has no variable {label!r} for --label; it has {format_list(variables)}.")
        return keys[0] if keys else None
    short_keys = [key for key in _match_leaf_names(_SHORT_LABEL, variables) if _is_label_array(variables[key])]
    keys = _match_leaf_names(_LABEL, variables) or short_keys
    keys = [key for key in keys if key not in _match_leaf_names(_UNLIKELY_LABEL, keys)] or keys
    if len(keys) > 1:  # Y can be a second view beside X, and a vector can be a list of the classes
        matrices = [matrix for value in variables.values() for matrix in _list_items(value)]
        sizes = {size for matrix in matrices if _contains_matrices(matrix) for size in matrix.shape}
        vectors = {key: v for key in keys if (v := _try_convert_labels(variables[key])) is not None and len(v) in sizes}
        codes = [np.unique(vector, return_inverse=True)[1] for vector in vectors.values()]
        if not codes or any(not np.array_equal(codes[0], other) for other in codes):
            raise DataError(f"{name}: each of {format_list(keys)} could be the labels. Name one with --label.")
        keys = sorted(vectors, key=lambda key: _contains_matrices(variables[key]))
    return keys[0] if keys else None


def _try_convert_labels(value: Any) -> np.ndarray | None:
    if (vector := flatten_vector(value)) is not None:
        return vector
    if _is_cell(value):  # the same labels once per view
        copies = [_try_convert_labels(item) for item in value]
        return copies[0] if all(c is not None and np.array_equal(c, copies[0]) for c in copies) else None  # type: ignore[arg-type]
    if _is_numeric(value) and len(value.shape) == 2:
        if is_sparse(value):
            check_memory_available(8 * int(value.shape[0]) * int(value.shape[1]), "The matrix of labels")
            value = value.toarray()
        for one_hot in (value, value.T):
            if np.isin(one_hot, (-1, 0, 1)).all() and ((one_hot == 1).sum(axis=1) == 1).all():
                return np.asarray(one_hot.argmax(axis=1))
    return None


def _convert_labels(subject: str, value: Any) -> np.ndarray:
    labels = _try_convert_labels(value)
    if labels is None:
        raise DataError(
            f"{subject} is not one label per sample: expected a vector, a one-hot matrix, or a cell with the same "
            "labels for every view. Name another variable with --label."
        )
    return labels


def _select_views(
    name: str, variables: dict[str, Any], row_count: int | None, spec: FileSpec
) -> tuple[dict[str, Any], list[str]]:
    """Return the matrices by view name, and the keys of the variables used."""
    if spec.views:
        views, view_keys = {}, []
        for view, patterns in spec.views.items():
            keys = _match_variables(to_string_list(patterns), variables)
            if len(keys) != 1 or not (_is_cell(variables[keys[0]]) or _is_numeric(variables[keys[0]])):
                raise DataError(f"{name}: --view {view} must name one matrix or cell among {format_list(variables)}.")
            matrices, names = (
                _unpack_cell(variables, keys[0]) if _is_cell(variables[keys[0]]) else ({view: variables[keys[0]]}, keys)
            )
            views.update({f"{view}_{key}" if key in views else key: matrix for key, matrix in matrices.items()})
            view_keys += names
        return views, view_keys
    keys = _find_matrix_keys(variables)
    if row_count == 1 or (row_count is None and not keys):  # one sample
        keys = [key for key, value in variables.items() if _is_numeric(value) or _is_cell(value)]
    reserved = _match_leaf_names(_NOT_A_VIEW, keys)
    reserved = [key for key in reserved if normalize_name(key) != "y" or _is_label_array(variables[key])]
    keys = [key for key in keys if key not in reserved]
    cells = [key for key in keys if _is_cell(variables[key])]
    cells = [key for key in cells if not filter_by_role(MASK, [key])] or cells
    if len(cells) > 1:
        cells = [
            key for key in cells if row_count is None or all(row_count in m.shape for m in variables[key])
        ] or cells
        cells = _match_leaf_names(_CONVENTIONAL_CELL, cells) or cells
    if len(cells) > 1:
        raise DataError(f"{name}: each of the cells {format_list(cells)} could hold the views. Name one with --view.")
    if cells:
        return _unpack_cell(variables, cells[0])
    if row_count is not None:
        # x3 beside x1 and x2 is a view even with one feature or a wrong length; a matrix of another name is not.
        matching_keys = [key for key in keys if row_count in variables[key].shape] or keys
        stems = {key.rstrip("0123456789") for key in matching_keys if key[-1].isdigit()}
        sibling_keys = [key for key in variables if key[-1].isdigit() and key.rstrip("0123456789") in stems]
        keys = [
            key for key in variables if key in matching_keys or (key in sibling_keys and _is_numeric(variables[key]))
        ]
    if not keys:
        raise DataError(f"{name} has no matrix of features among {format_list(variables)}. Name each with --view.")
    return {key: variables[key] for key in keys}, keys


def _unpack_cell(variables: dict[str, Any], key: str) -> tuple[dict[str, Any], list[str]]:
    """Return the views in cell array `key` and the keys used. A cell array of one string per view names them."""
    matrices = variables[key]
    name_keys = [
        other_key
        for other_key in _match_leaf_names(re.compile(r".*(view|fea|modal).*"), variables)
        if isinstance(names := variables[other_key], list)
        and all(isinstance(name, str) and name.strip() for name in names)
        and len(set(names)) == len(names) == len(matrices)
    ]
    if len(name_keys) == 1:
        return dict(zip(variables[name_keys[0]], matrices, strict=True)), [key, *name_keys]
    return dict(zip(generate_view_names(len(matrices)), matrices, strict=True)), [key]


def _orient_matrices(
    name: str, views: dict[str, Any], row_count: int | None, spec: FileSpec, schema: Schema | None
) -> list[Any]:
    """Return each matrix of `views` with shape (samples, features)."""
    matrices = list(views.values())
    shapes = ", ".join(f"{view!r} is {'×'.join(map(str, matrix.shape))}" for view, matrix in views.items())
    if any(len(matrix.shape) > 2 for matrix in matrices):
        raise DataError(f"{name}: {shapes}. Flatten each view to (samples, features), or use --ignore.")
    if spec.samples:
        return [matrix.T if spec.samples == "columns" else matrix for matrix in matrices]
    sample_counts = set.intersection(*(set(matrix.shape) for matrix in matrices))
    if row_count is not None:
        sample_counts &= {row_count}
    elif len(sample_counts) > 1 and schema:
        sample_counts -= {view.width for view in schema}
    if not sample_counts:
        labels = "" if row_count is None else f", and there are {row_count:,} labels"
        raise DataError(f"{name}: the views differ in their number of samples: {shapes}{labels}. Choose with --view.")
    sample_count = min(sample_counts)
    is_transposed = {matrix.shape[0] != sample_count for matrix in matrices if matrix.shape[0] != matrix.shape[1]}
    # A square view has the orientation of the others. If it is symmetric, its orientation is irrelevant.
    is_ambiguous = len(is_transposed) != 1 and any(m.shape[0] == m.shape[1] and (m != m.T).sum() for m in matrices)
    if len(sample_counts) > 1 or is_ambiguous:
        raise DataError(f"{name}: {shapes}, so samples could be rows or columns. Specify which with --samples.")
    return [
        m.T if m.shape[0] != sample_count or (m.shape[1] == sample_count and is_transposed == {True}) else m
        for m in matrices
    ]
