"""Conversion of workbook sheets to CSV, so that the text reader handles their titles, headers and missing cells."""

import csv
import io
from typing import Any

from tmlc_dist.data.formats.files import File, open_input
from tmlc_dist.errors import require_extra


def read_sheets(file: File, sheet_name: str | None = None, decimal: str = ".") -> dict[str, bytes]:
    """Return the CSV content of each visible, non-empty sheet, or only of `sheet_name`."""
    with require_extra("excel", file.name):
        from python_calamine import CalamineWorkbook, SheetVisibleEnum
    fill_merged_cells = not file.base_name.lower().endswith(".ods")  # calamine reports none for OpenDocument
    with open_input(file) as stream:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = (
            workbook.get_sheet_by_name(name, load_merged_cells=fill_merged_cells)
            for name in ([sheet_name] if sheet_name else visible)
        )
        texts = {sheet.name: _convert_to_csv(sheet, fill_merged_cells, decimal) for sheet in sheets}
    return {name: text.encode() for name, text in texts.items() if text.strip()}


def _convert_to_csv(sheet: Any, fill_merged_cells: bool, decimal: str) -> str:
    rows, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    # A vertically merged cell stores its value in its first row only.
    for (first_row, column), (last_row, last_column) in sheet.merged_cell_ranges if fill_merged_cells else ():
        if column == last_column and first_row >= top and rows and 0 <= column - left < len(rows[0]):
            for row in rows[first_row - top + 1 : last_row - top + 1]:
                row[column - left] = rows[first_row - top][column - left]
    buffer = io.StringIO()
    cells = ([_format_number(cell, decimal) if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(buffer, lineterminator="\n").writerows(cells)
    return "\n" * top + buffer.getvalue()  # keeps line numbers equal to the sheet's row numbers


def _format_number(cell: float, decimal: str) -> str:
    """Format `cell` as an integer if it is one (Excel stores floats), and otherwise with the separator `decimal`."""
    return str(int(cell)) if cell.is_integer() else str(cell).replace(".", decimal)
