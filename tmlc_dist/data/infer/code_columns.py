"""Detection of columns whose values parse as numbers but are category codes."""

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.schema import Schema


def find_code_candidates(table: AnnotatedTable, columns: list[str], schema: Schema | None) -> set[str]:
    """Return the `columns` that the file declares categorical or writes with leading zeros.

    A complete spec and a model's `schema` already fix each column's type, so neither gains a category.
    """
    if schema is not None:
        encoded = {encoder.column for view in schema for encoder in view.encoders if not encoder.is_identity}
        columns = [column for column in columns if column in encoded]
    elif table.spec.is_complete:
        columns = []
    return {*table.table.categorical_columns, *table.table.get_zero_padded_columns()}.intersection(columns)
