"""Numeric columns."""

from dataclasses import dataclass

import numpy as np

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder
from tmlc_dist.data.formats.cells import to_numeric_array
from tmlc_dist.data.validation import RowDescriber


@dataclass(frozen=True)
class NumberEncoder(ColumnEncoder):
    kind = "number"
    description = "numbers"
    example_value = 0
    is_identity = True

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        return to_numeric_array(cells, self.column, describe_row)[:, None]
