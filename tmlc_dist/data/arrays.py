"""Reading the estimator's input: arrays, sparse matrices and data frames."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.matrices import compute_block_slices, is_sparse
from tmlc_dist.data.memory_source import MemorySource, as_matrix, as_vector, check_view_sizes
from tmlc_dist.data.names import generate_view_names
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.data.source import Source
from tmlc_dist.errors import DataError


def from_arrays(
    x: Any,
    labels: Any = None,
    *,
    ids: Any = None,
    groups: Any = None,
    view_sizes: Sequence[int] | None = None,
    schema: Schema | None = None,
) -> Source:
    """Read a dict or list of views, or one matrix that is a single view or is split by `view_sizes`.

    With a model's `schema`, the result has that model's views, encoded by that model's encoders.
    """
    if isinstance(x, Source):  # its schema keeps the encoders
        if labels is not None:
            groups = x.get_groups() if groups is None else as_vector(groups)
            x = MemorySource(x.name, x.schema, read_all_rows(x), as_vector(labels), groups=groups)
        return x.align_to(schema or x.schema)
    if isinstance(x, Mapping) and not is_sparse(x):  # a DOK matrix is a dict too
        views = {str(name): _wrap_text_in_frame(str(name), view) for name, view in x.items()}
    else:
        arrays = list(x) if _is_list_of_views(x) else [_wrap_text_in_frame("text", x) if hasattr(x, "iloc") else x]
        views = dict(zip(generate_view_names(len(arrays)), arrays, strict=True))
    keys = {role: values for role, values in (("label", labels), ("group", groups), ("id", ids)) if values is not None}
    if any(hasattr(view, "columns") for view in views.values()):
        from tmlc_dist.data.frames import from_frames  # imports pandas

        source = from_frames(views, keys, view_sizes, schema)
    else:
        matrices = {name: as_matrix(view, name) for name, view in views.items()}
        if view_sizes is not None and len(matrices) == 1:
            (matrix,) = matrices.values()
            check_view_sizes(view_sizes, matrix.shape[1])
            names = generate_view_names(len(view_sizes)) if len(view_sizes) > 1 else list(matrices)
            matrices = {
                name: matrix[:, block] for name, block in zip(names, compute_block_slices(view_sizes), strict=True)
            }
        array_schema = tuple(View(name, int(m.shape[1]), sparse=is_sparse(m)) for name, m in matrices.items())
        labels, ids, groups = (None if values is None else as_vector(values) for values in (labels, ids, groups))
        source = MemorySource("X", array_schema, list(matrices.values()), labels, ids, groups=groups)
    widths = [len(view.columns) or view.width for view in source.schema]
    if view_sizes is not None and len(views) > 1 and list(view_sizes) != widths:
        raise DataError(f"view_sizes is {list(view_sizes)}, but the views have the widths {widths}. Omit it.")
    return source if schema is None else source.prepare_for_model(schema)


def _wrap_text_in_frame(name: str, view: Any) -> Any:
    """Convert a list or Series of text or images to a one-column data frame."""
    cells = view if isinstance(view, list | tuple) or getattr(view, "ndim", 2) == 1 else ()
    if any(isinstance(cell, str | bytes | PurePath) or hasattr(cell, "getexif") for cell in cells) or (
        len(cells) and all(cell is None for cell in cells)
    ):
        import pandas as pd

        return pd.DataFrame({name: view})
    return view


def _is_list_of_views(x: Any) -> bool:
    if not isinstance(x, list | tuple) or not x:
        return False
    first_item = x[0]
    if hasattr(first_item, "shape"):
        return len(first_item.shape) >= 2
    return isinstance(first_item, list | tuple) and len(first_item) > 0 and np.ndim(first_item[0]) > 0
