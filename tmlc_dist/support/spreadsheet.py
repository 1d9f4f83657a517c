"""CSV output with formula escaping, so that spreadsheets display user-supplied strings as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tmlc_dist.support import storage

_FORMULA_PREFIX = r"[=@+\-\t\r]"


def escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate, except signed numbers and bare signs."""
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.and_not(
        pc.match_substring_regex(column, f"^{_FORMULA_PREFIX}"), pc.match_substring_regex(column, r"^[+\-][\d.+\-]*$")
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def unescape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the apostrophes that `escape_formulas` added."""
    return pc.replace_substring_regex(column, f"^'({_FORMULA_PREFIX})", r"\1")


def write_csv(location: str, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    table = pa.table({name: escape_formulas(pa.chunked_array([[row.get(name) for row in rows]])) for name in columns})
    with storage.open_atomic_writer(location) as stream:
        pa.csv.write_csv(table, stream)
