"""Finding the image columns of tables. It precedes the other roles, since paths would otherwise become mere ids."""

from collections.abc import Sequence

import pyarrow as pa

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.formats.table import Table
from tmlc_dist.data.images.cells import ImageFile, ImageValue, parse_image_cell, resembles_image
from tmlc_dist.data.names import match_patterns
from tmlc_dist.data.schema import Schema
from tmlc_dist.data.spec import NONE, ReadOptions, to_string_list

_SAMPLE_ROWS = {"text": 1000, "other": 32}  # rows per batch, by column kind. A cell of bytes can be large
_MAX_CHECKED_PATHS = 100


def mark_image_columns(annotated: AnnotatedTable, options: ReadOptions, schema: Schema | None) -> None:
    """Set `image_columns`: as in the model's `schema`, or as specified, or by content."""
    table, spec = annotated.table, annotated.spec
    columns = [c for c, kind in table.kinds.items() if kind != "vector" and c not in annotated.ignored]
    if schema:
        patterns = [e.column for view in schema for e in view.encoders if isinstance(e, ImageEncoder)]
    else:
        patterns = list(options.images) or to_string_list(spec.images)
    if patterns or schema:
        annotated.image_columns = match_patterns([pattern for pattern in patterns if pattern != NONE], columns)
    elif not spec.is_complete:
        typed = [*options.text, *options.categories, *to_string_list(spec.text), *to_string_list(spec.categories)]
        excluded = match_patterns(
            [*typed, *filter(None, (options.label, options.group, spec.label, spec.group))], columns
        )
        annotated.image_columns = _detect_image_columns(table, [c for c in columns if c not in excluded])
    annotated.explicit_features.update(annotated.image_columns)
    annotated.requested_features.update(annotated.image_columns)


def _detect_image_columns(table: Table, columns: list[str]) -> list[str]:
    if table.image_columns:
        return [column for column in table.image_columns if column in columns]
    found = set()
    for kind, batch_rows in _SAMPLE_ROWS.items():
        pending = [c for c in columns if table.kinds[c] == kind or (kind == "text" and c in table.untyped_columns)]
        start = 0
        for batch in table.read_batches(pending, 0, table.n_rows, batch_rows, set(pending)) if pending else ():
            directories = table.get_directories(start)
            start += len(batch[pending[0]])
            for column in list(pending):
                cells = batch[column][:batch_rows]
                cells = cells.drop_null().to_pylist() if isinstance(cells, pa.Array) else cells
                if values := [value for cell in cells if (value := parse_image_cell(cell, directories))]:
                    pending.remove(column)
                    found |= {column} if _holds_images(values, "://" in directories[0]) else set()
            if not pending or kind == "text":
                break
    return [column for column in columns if column in found]


def _holds_images(values: Sequence[ImageValue], is_remote: bool) -> bool:
    """Whether most `values` resemble images, and one is inline or exists. A local table's URIs are not requested."""
    images = list(filter(resembles_image, values))
    return 2 * len(images) > len(values) and any(
        not isinstance(image, ImageFile)
        or (("://" not in image.path or (is_remote and not image.path.startswith("http"))) and image.find_location())
        for image in images[:: max(1, len(images) // _MAX_CHECKED_PATHS)]
    )


def assign_path_ids(tables: Sequence[AnnotatedTable]) -> None:
    """Use distinct paths as the ids of a table that has none. If several tables are keyed by them, one is embedded."""
    embedded_ids = set()
    for annotated in sorted(tables, key=lambda annotated: bool(annotated.spec.holds)):
        if not annotated.id and "id" not in annotated.fixed_roles:
            annotated.id = next((c for c in annotated.image_columns if _has_distinct_paths(annotated, c)), None)
        if annotated.id in annotated.image_columns:
            if annotated.id in embedded_ids:
                annotated.image_columns.remove(annotated.id)
            embedded_ids.add(annotated.id)


def _has_distinct_paths(annotated: AnnotatedTable, column: str) -> bool:
    table = annotated.table
    if table.kinds[column] != "text":
        return False
    first_cell = next(table.read_batches([column], 0, 1, 1, {column}))[column][0]
    if str(first_cell).startswith("data:"):
        return False
    paths = annotated.get_values(column).tolist()
    return len(set(paths)) == len(paths) and all(map(parse_image_cell, paths))
