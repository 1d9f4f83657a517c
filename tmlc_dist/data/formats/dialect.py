"""Detection of a text table's delimiter, title rows, header and decimal separator from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile

from tmlc_dist.data.formats.cells import ColumnKind
from tmlc_dist.data.names import ID, LABEL, deduplicate_names, filter_by_role, normalize_name
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.validation import MAX_WIDTH
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS, is_number
from tmlc_dist.errors import DataError

COMMENT_PREFIXES = ("#", "!")  # GEO files use "!"
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?")
_COMPOUND = re.compile(r"\d[.,]\d+[.,]\d|\d['’\s]\d{3}|^\([\d.]+\)$|^[\d.,]+-$")
_MAX_EXTRA_HEADER_ROWS = 3
type Row = list[str]

csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # a cell can hold a whole document


@dataclass
class TextLayout:
    delimiter: str
    decimal: str = "."
    skip_lines: int = 0  # number of lines before the header
    data_start_line: int = 0  # number of lines before the first data row
    has_header: bool = False
    columns: list[str] = field(default_factory=list)
    kinds: dict[str, ColumnKind] = field(default_factory=dict)  # excludes empty padding columns
    fractional_columns: set[str] = field(default_factory=set)
    distinct_ratios: dict[str, float] = field(default_factory=dict)
    untyped_columns: set[str] = field(default_factory=set)
    duplicate_names: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def sniff_layout(
    name: str, lines: list[str], dialect: Dialect, known_names: Collection[str], expect_header: bool
) -> TextLayout:
    """Detect whatever `dialect` leaves unset from `lines`, the start of the file `name`.

    A row that contains one of `known_names` is the header. `expect_header` decides if the table has no numeric column.
    """
    comment_count = dialect.skip_lines or 0
    if dialect.skip_lines is None:
        comment_count = next(
            (i for i, line in enumerate(lines) if line.strip() and not line.startswith(COMMENT_PREFIXES)), 0
        )
    layout = TextLayout(dialect.delimiter or _detect_delimiter(lines[comment_count:]))
    numbered_rows = [(comment_count + line, row) for line, row in _parse_rows(lines[comment_count:], layout.delimiter)]
    if not numbered_rows:
        raise DataError(f"{name} is empty: it has no rows.")
    rows = [row for _, row in numbered_rows]
    width = _get_modal_width(rows)
    if width > MAX_WIDTH:
        raise DataError(f"{name} has {width:,} columns, and the limit is {MAX_WIDTH:,}. Select features first.")
    title_count = _count_title_rows(rows, width) if dialect.skip_lines is None else 0
    title_count = next(
        (
            i
            for i, row in enumerate(rows[:title_count])
            if len(row) == width and _contains_known_name(row[1:], known_names)
        ),
        title_count,
    )
    first_row, body = rows[title_count], [row for row in rows[title_count + 1 :] if len(row) == width]
    if (
        title_count
        and width == 2
        and layout.delimiter == ","
        and not dialect.delimiter
        and all(map(str.isdigit, first_row))
    ):
        raise DataError(
            f"{name} is either one column with decimal commas (--delimiter ';'), or two columns below a title "
            f"(--skip-lines {numbered_rows[title_count - 1][0]}). Pass one of the two flags."
        )
    if dialect.header is None:
        layout.has_header = _contains_known_name(first_row, known_names) or _is_header(
            name, first_row, body, expect_header
        )
    else:
        layout.has_header = dialect.header
    layout.skip_lines = numbered_rows[title_count - 1][0] if title_count else comment_count
    if comment_count and dialect.skip_lines is None and not title_count and dialect.header is not False:
        # NumPy and other tools write the header as the last comment line.
        comment = lines[comment_count - 1].removeprefix("# ")
        comment_cells = next((row for _, row in _parse_rows([comment], layout.delimiter)), [])
        is_sample = (
            not layout.has_header
            or not any(map(_is_text, first_row))
            or _contains_known_name(comment_cells, known_names)
        )
        if is_sample and len(comment_cells) == width and sum(map(_is_text, comment_cells)) * 2 > width:
            dialect = replace(dialect, skip_lines=comment_count - 1, header=True)
            return sniff_layout(
                name,
                [*lines[: comment_count - 1], comment, *lines[comment_count:]],
                dialect,
                known_names,
                expect_header,
            )
    layout.data_start_line = numbered_rows[title_count][0] if layout.has_header else layout.skip_lines
    if dialect.skip_lines is None and (title := next(filter(str.strip, lines[: layout.skip_lines]), None)):
        layout.notes.append(
            f"{name}: skipped {layout.skip_lines} line(s) above the table, from {title.strip()[:40]!r}."
        )
    if layout.has_header and dialect.samples != "columns" and (extra_count := _count_extra_header_rows(body)):
        layout.data_start_line = next(line for line, row in numbered_rows if row is body[extra_count - 1])
        layout.notes.append(f"{name}: skipped {extra_count} more header row(s), from {max(body[0], key=len)[:40]!r}.")
        body = body[extra_count:]
    if not layout.has_header and len(first_row) == width:
        body = [first_row, *body]
    distinct_values = [set(column) - {""} for column in zip(*body, strict=True)] or [set() for _ in range(width)]
    _infer_columns(name, layout, first_row if layout.has_header else None, distinct_values)
    layout.distinct_ratios = {
        c: len(v) / max(len(body), 1) for c, v in zip(layout.columns, distinct_values, strict=True)
    }
    numeric_values = [
        v for column, v in zip(layout.columns, distinct_values, strict=True) if layout.kinds.get(column) == "number"
    ]
    layout.decimal = dialect.decimal or _detect_decimal_separator(name, set().union(*numeric_values), layout.delimiter)
    return layout


def _contains_known_name(row: Row, known_names: Collection[str]) -> bool:
    return any(normalize_name(cell) in known_names and _is_text(cell) for cell in row)


def _parse_rows(lines: list[str], delimiter: str) -> list[tuple[int, Row]]:
    """Return the non-blank rows, each with the number of its last line."""
    reader = csv.reader(
        map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row)]


def _get_modal_width(rows: list[Row]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.5), width), default=0)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter with the best score for consistent row widths and for the ratio of numeric cells."""
    lines = [line for line in lines if line.strip()][:200]
    scores = {}
    for delimiter in "\t;,|":
        rows = (
            [row for _, row in _parse_rows(lines, delimiter)][:40] if any(delimiter in line for line in lines) else []
        )
        rows = [row for row in rows if not row[0].startswith(COMMENT_PREFIXES)] or rows
        width = _get_modal_width(rows)
        has_modal_width = [len(row) == width for row in rows]
        if width > 1 and (2 * sum(has_modal_width) > len(has_modal_width) or all(len(row) > 1 for row in rows[-2:])):
            cells = [cell for row in rows[-5:] for cell in row[:100]]
            scores[delimiter] = (
                sum(len(row) > 1 for row in rows) / len(rows),
                sum(has_modal_width[1:]) / len(has_modal_width),
                sum(not _is_text(cell) for cell in cells) / len(cells),
            )
    if scores:
        return max(scores, key=lambda delimiter: sum(scores[delimiter]))
    last_line = next((line for line in reversed(lines) if not line.startswith(COMMENT_PREFIXES)), "")
    tokens = re.sub(r'"[^"]*"', "0", last_line).split()  # R's write.table quotes its text
    return (
        " "
        if len(tokens) > 1 and all(map(is_number, tokens[1:])) and (len(tokens) > 2 or is_number(tokens[0]))
        else ","
    )


def _is_text(cell: str) -> bool:
    return cell not in NUMERIC_MISSING_TOKENS and not is_number(cell)


def _count_title_rows(rows: list[Row], width: int) -> int:
    """Return the number of leading text rows that do not fill the table's `width`."""
    for count, (row, next_row) in enumerate(pairwise(rows)):
        nonempty = [cell for cell in row if cell]
        text_count = sum(map(_is_text, nonempty))
        precedes_header = len(next_row) >= width - 1 and sum(map(_is_text, next_row)) * 2 > len(next_row)
        precedes_header = precedes_header or bool(filter_by_role(ID, next_row[:1])) or _is_column_numbering(next_row)
        if not _is_text(nonempty[0]) or text_count * 2 < len(nonempty):
            return count
        if len(row) == width:
            # A title is padded with delimiters. So is a sample with only an id, but no header follows that.
            precedes_sparse_row = sum(map(bool, next_row)) * 2 <= width and not any(map(is_number, next_row[2:]))
            precedes_numbers = len(nonempty) == 1 and width > 2 and is_number(next_row[0])
            if not (
                len(nonempty) * 2 <= width
                and not row[-1]
                and (precedes_header or precedes_sparse_row or precedes_numbers)
            ):
                return count
        elif len(nonempty) > 1 and len(nonempty) * 2 > width - 1 and not precedes_header and not row[0].startswith("#"):
            return count
    return len(rows) - 1


def _count_extra_header_rows(body: list[Row]) -> int:
    """Count the rows below the header that describe the columns, such as a survey's questions or a row of units."""
    if marked := [i for i, row in enumerate(body[:_MAX_EXTRA_HEADER_ROWS]) if all('{"ImportId"' in c for c in row)]:
        return marked[0] + 1  # Qualtrics ends its header with such a row
    columns = list(zip(*(body[_MAX_EXTRA_HEADER_ROWS:][:20] or body[-1:]), strict=True))
    numeric_indices = [
        i for i, cells in enumerate(columns) if any(map(is_number, cells)) and not any(map(_is_text, cells))
    ]

    def is_description(row: Row) -> bool:
        cells = [row[i] for i in numeric_indices]
        words = {cell for cell in cells if _is_text(cell) and not any(map(str.isdigit, cell[:2]))}
        repeats_value = any(_is_text(cell) and cell in column for cell, column in zip(row, columns, strict=True))
        has_only_units = (
            len(row) > 1
            and sum(cell not in NUMERIC_MISSING_TOKENS for cell in row) == sum(cell in words for cell in cells) > 0
        )
        return (len(words) > 1 or has_only_units) and not any(map(is_number, cells)) and not repeats_value

    return len(list(takewhile(is_description, body[:_MAX_EXTRA_HEADER_ROWS])))


def _is_column_numbering(cells: Row) -> bool:
    """Return whether `cells` are pandas' default column names, optionally followed by a label column "0"."""
    cells = cells[:-1] if len(cells) > 2 and cells[-1] == "0" and "0" in cells[:-1] else cells
    integers = [int(cell) for cell in cells if cell.isascii() and cell.isdigit()]
    is_sequence = sorted(integers) == list(range(len(integers))) or integers == list(range(1, len(integers) + 1))
    return (
        len(integers) > 1
        and len(integers) == sum(1 for cell in cells if is_number(cell)) >= len(cells) - 2
        and is_sequence
    )


def _is_header(name: str, first_row: Row, body: list[Row], expect_header: bool) -> bool:
    if filter_by_role(ID, first_row[:1]) or (
        filter_by_role(LABEL, first_row) and not any(filter_by_role(LABEL, row) for row in body[:5])
    ):
        return True
    if first_row == ["", "0"] and all(row[0] for row in body):  # a Series, as pandas writes it
        return True
    if body and len(first_row) != len(body[0]):
        return sum(map(_is_text, first_row)) * 2 > len(first_row)
    columns = list(zip(*body[:20], strict=True))
    numeric_indices = [
        i for i, cells in enumerate(columns) if sum(map(_is_text, cells)) * 2 < len(cells) and any(cells)
    ]
    candidates = [first_row[i] for i in numeric_indices] if body else first_row
    if sum(map(_is_text, candidates)) * 2 > sum(map(bool, candidates)) or (
        body and not first_row[0] and not numeric_indices
    ):
        return True
    if not body:
        return False
    if not numeric_indices:  # a column name does not occur among the column's values
        return expect_header and not any(
            cell in column for cell, column in zip(first_row, zip(*body, strict=True), strict=True)
        )
    values = [[row[i] for i in numeric_indices] for row in body]
    if _is_column_numbering(candidates) and not any(map(_is_column_numbering, values)):
        # A short sequence could be a sample, unless a column below it holds only fractions.
        is_ordered = candidates[:2] == ["0", "1"] or len(candidates) > 2
        if (
            len(candidates) > 5
            or not first_row[0]
            or (is_ordered and any(_has_only_fractions(columns[i]) for i in numeric_indices))
        ):
            return True
        is_ambiguous = (
            len(candidates) > 2
            and candidates[:-1] == sorted(candidates[:-1])
            and candidates[-1] in ("0", max(candidates))
        )
    else:  # wavelengths or dates as column names, or a text cell in the first row
        is_ambiguous = any(map(_is_text, candidates)) or (
            len(candidates) > 7 and _is_increasing(candidates) and not any(map(_is_increasing, values))
        )
    if is_ambiguous:
        detail = next((f" It holds the text {cell!r} among numbers." for cell in candidates if _is_text(cell)), "")
        raise DataError(
            f"{name}: the first row could be a header or a sample.{detail} Correct it, or pass --header or --no-header."
        )
    return False


def _has_only_fractions(cells: tuple[str, ...]) -> bool:
    return all(_FRACTION.fullmatch(cell) for cell in cells if cell not in NUMERIC_MISSING_TOKENS)


def _is_increasing(cells: Row) -> bool:
    try:
        return all(a < b for a, b in pairwise(float(cell.replace(",", ".")) for cell in cells))
    except ValueError:
        return False


def _infer_columns(name: str, layout: TextLayout, header: Row | None, distinct_values: list[set[str]]) -> None:
    width = len(distinct_values)
    nonempty_indices = [i for i, values in enumerate(distinct_values) if values]
    if header is None:
        names = [str(i) for i in range(width)]
        padding_indices = (
            set(range(nonempty_indices[-1] + 1, width))
            if nonempty_indices and len(distinct_values[nonempty_indices[0]]) > 1
            else set()
        )
    else:
        while len(header) > width and not header[-1]:
            header = header[:-1]
        if len(header) == width - 1:  # R omits the row-name header; other tools add a trailing delimiter
            header = ["", *header] if distinct_values[-1] else [*header, ""]
        if len(header) != width:
            raise DataError(
                f"{name}: the header on line {layout.data_start_line} has {len(header)} cells, and the rows have "
                f"{width}. Check --delimiter and --skip-lines; numbers with a decimal comma need another delimiter."
            )
        padding_indices = {i for i in range(width) if not header[i] and not distinct_values[i]}
        names = [header[0].removeprefix("# "), *header[1:]]
        if names[-1] == "0" and _is_column_numbering(names) and names.count("0") > 1:
            names[-1] = str(width - 1)
        layout.duplicate_names = tuple(column for column, count in Counter(names).items() if column and count > 1)
        names = deduplicate_names(names, name, layout.notes)
    layout.columns = names
    for i, (column, values) in enumerate(zip(names, distinct_values, strict=True)):
        if i not in padding_indices:
            values = values - NUMERIC_MISSING_TOKENS
            # One cell with several separators is a typo. More are dates, amounts or lists: 17.05.2024 or 1,8,10.
            is_compound = sum(bool(_COMPOUND.search(value)) for value in values) >= min(2, len(values) or 1)
            layout.kinds[column] = "text" if is_compound or 2 * sum(map(_is_text, values)) > len(values) else "number"
            if not values:
                layout.untyped_columns.add(column)
            if any(_FRACTION.fullmatch(cell) and not float(cell.replace(",", ".")).is_integer() for cell in values):
                layout.fractional_columns.add(column)
    if padding_indices and header is None:
        layout.notes.append(f"{name}: left out the empty columns after the first {width - len(padding_indices):,}.")


def _detect_decimal_separator(name: str, cells: set[str], delimiter: str) -> str:
    numbers_by_separator = {
        separator: [cell for cell in cells if separator in cell and is_number(cell)] for separator in ".,"
    }
    separator = "," if len(numbers_by_separator[","]) > len(numbers_by_separator["."]) else "."
    matches_thousands = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}").fullmatch
    if (
        numbers_by_separator[separator]
        and (separator == "," or delimiter == ";")
        and all(map(matches_thousands, numbers_by_separator[separator]))
    ):
        raise DataError(
            f"{name}: in numbers such as {min(numbers_by_separator[separator])}, {separator!r} could mark decimals "
            f"or thousands. For decimals pass --decimal '{separator}'; otherwise save the file without thousands "
            "separators."
        )
    return separator
