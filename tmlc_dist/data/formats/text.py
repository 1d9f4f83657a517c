"""Reader for a CSV or TSV file, parsed by Arrow one block of lines at a time."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, compress, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tmlc_dist.data.formats.dialect import COMMENT_PREFIXES, sniff_layout
from tmlc_dist.data.formats.files import File, open_input
from tmlc_dist.data.formats.table import ColumnBatch, Table
from tmlc_dist.data.source import find_overlapping_parts, locate_row
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.values import (
    MAX_SCALE_LEVELS,
    NUMERIC_MISSING_TOKENS,
    has_words_beside_numbers,
    is_number,
    parse_key_column,
    parse_numbers,
)
from tmlc_dist.errors import ConfigError, DataError

BLOCK_BYTES = 32 << 20
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 1 << 18
# Arrow builds one converter per column, each with a lookup table of the null tokens: 25 KB with all of them.
_MAX_COLUMNS_PER_PARSE, _MAX_COLUMNS_WITH_ALL_TOKENS = 32_768, 1024
_MAX_SCALE_COLUMNS = 500
_UNCLOSED_QUOTE = re.compile(rb'(?m)(?:^|\t)"(?:[^\t"\n]|"")*(?:\t|$)')
_COMMENT_PREFIX_BYTES = tuple(mark.encode() for mark in COMMENT_PREFIXES)


@dataclass(frozen=True)
class _Block:
    offset: int
    size: int
    line: int  # number of lines before the block
    row: int
    n_rows: int
    blank_rows: tuple[int, ...]  # rows of delimiters only, counted within the block


class TextTable(Table):
    """A first pass indexes the blocks and keeps the label and id columns. Features are parsed on demand."""

    is_parsed = True

    def __init__(
        self,
        file: File,
        dialect: Dialect,
        known_names: Collection[str] = (),
        expect_header: bool = True,
        content: bytes = b"",
    ) -> None:
        """`content`, if given, replaces the file's bytes. See `sniff_layout` for the other parameters."""
        self.name, self._file, self._encoding, self._content = file.name, file, dialect.encoding, content
        try:
            codecs.lookup(self._encoding or "utf-8")
        except LookupError as error:
            raise ConfigError(f"--encoding {self._encoding} is unknown. Try cp1252 or utf-16.") from error
        with self._open_stream(0) as stream:
            file.require_data()
            sample = [*islice(stream, 12 + (dialect.skip_lines or 0))]
            while (
                any(line.startswith(_COMMENT_PREFIX_BYTES) for line in sample[-12:])
                and 12 <= len(sample) < 10_000
                and stream.peek(1)
            ):
                sample.append(stream.readline())
            sample += stream.readlines(_SAMPLE_BYTES)[:_SAMPLE_LINES]
            lines = b"".join(sample).splitlines(keepends=True)[: len(sample) + _SAMPLE_LINES]
            self._layout = layout = sniff_layout(
                self.name, [line.decode("utf-8-sig") for line in lines], dialect, known_names, expect_header
            )
        self._offset = sum(map(len, lines[: layout.data_start_line]))
        # A header that contains a number could equal a data row, so its repetition is not checked.
        has_text_header = layout.has_header and len(layout.kinds) > 1 and not any(map(is_number, layout.columns))
        self._header = lines[layout.data_start_line - 1].removeprefix(codecs.BOM_UTF8) if has_text_header else b""
        self.kinds, self.has_names = layout.kinds, layout.has_header
        self.notes, self.untyped_columns = tuple(layout.notes), frozenset(layout.untyped_columns)
        self.settings = {"header": layout.has_header, "skip_lines": layout.skip_lines}
        self.settings |= {} if content else {"delimiter": layout.delimiter, "decimal": layout.decimal}
        self.duplicate_names = layout.duplicate_names
        self._zero_padded_columns: set[str] = set()
        self._registered_columns: set[str] = set()
        self._column_cache: dict[str, pa.Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_column_cache": {}}

    @contextmanager
    def _open_stream(self, offset: int) -> Iterator[io.BufferedReader]:
        with open_input(self._file) as raw:
            raw = pa.BufferReader(self._content) if self._content else raw
            stream = io.BufferedReader(pa.transcoding_input_stream(raw, self._encoding or "utf-8", "utf-8"), 1 << 16)
            try:
                if stream.seekable():
                    stream.seek(offset)
                else:
                    for position in range(0, offset, BLOCK_BYTES):
                        stream.read(min(BLOCK_BYTES, offset - position))
                yield stream
            except UnicodeError as error:
                raise DataError(
                    f"{self.name} is not {self._encoding or 'UTF-8'} text. Name its encoding with --encoding "
                    "(Excel writes cp1252 or utf-16), or save it as CSV UTF-8."
                ) from error

    def _strip_footer(self, data: bytes) -> bytes:
        """Remove trailing comment lines from `data`. A full-width row is never a comment."""
        end, width, delimiter = len(data), len(self._layout.columns), self._layout.delimiter.encode()
        while end and width > 1:
            start = data.rfind(b"\n", 0, end - 1) + 1
            line = data[start:end].strip()
            cells = line.rstrip(delimiter).split(delimiter)
            is_row = line.count(b'"') % 2 or (
                len(cells) > 1 and data.count(delimiter, start, end) + 1 >= width and delimiter != b" "
            )
            if line and (is_row or not line.startswith(_COMMENT_PREFIX_BYTES)):
                break
            end = start
        return data[:end] if data[end:].strip() and data[end:].strip(b" \t\r\n")[:1] in _COMMENT_PREFIX_BYTES else data

    def _collapse_spaces(self, data: bytes) -> bytes:
        """Reduce the runs of spaces in a space-aligned table to one delimiter each."""
        return re.sub(rb"(?m)^ +| +(?= |\r?$)", b"", data) if self._layout.delimiter == " " else data

    def _uses_quoting(self, data: bytes) -> bool:
        """Return whether quotes in `data` delimit cells. Many TSV writers never quote, so a quote may be unclosed."""
        if self._layout.delimiter != "\t" or b'"' not in data or not _UNCLOSED_QUOTE.search(data):
            return True
        return any(line and line.count(b"\t") + 1 != len(self._layout.columns) for line in data.splitlines())

    def _parse_block(self, data: bytes, types: dict[str, pa.DataType], repair: bool = False) -> dict[str, pa.Array]:
        layout, data = self._layout, self._collapse_spaces(data)
        if repair:  # lines of spaces, and blank rows with too few or too many cells
            blank_pattern = rb'(?m)^(?:[ \t"%b]+)(?=\r?$)' % re.escape(layout.delimiter.encode())
            empty_row = layout.delimiter.encode() * (len(layout.columns) - 1) or b'""'
            data = re.sub(blank_pattern, lambda line: empty_row if line[0].strip(b" ") else b"", data)
        null_tokens = list(NUMERIC_MISSING_TOKENS)
        if len(types) > _MAX_COLUMNS_WITH_ALL_TOKENS:
            null_tokens = [token for token in null_tokens if token.encode() in data]
        read_options = arrow_csv.ReadOptions(column_names=layout.columns, block_size=len(data) + 1, use_threads=False)
        parse_options = arrow_csv.ParseOptions(
            delimiter=layout.delimiter, quote_char=self._uses_quoting(data) and '"', newlines_in_values=True
        )
        arrays: list[pa.Array] = []
        for names in batched(types, _MAX_COLUMNS_PER_PARSE, strict=False):
            convert_options = arrow_csv.ConvertOptions(
                include_columns=names,
                column_types={name: types[name] for name in names},
                null_values=null_tokens,
                decimal_point=layout.decimal,
            )
            table = arrow_csv.read_csv(pa.BufferReader(data), read_options, parse_options, convert_options)
            arrays += (
                column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
            )
        return dict(zip(types, arrays, strict=True))

    def _parse_strings(self, data: bytes, columns: Sequence[str], line: int) -> dict[str, pa.Array]:
        """Parse `columns` as trimmed strings. Raises DataError with the line number if a row is malformed."""
        try:
            table = self._parse_block(data, dict.fromkeys(columns, pa.string()))
        except pa.ArrowInvalid:
            try:
                table = self._parse_block(data, dict.fromkeys(columns, pa.string()), repair=True)
            except pa.ArrowInvalid:
                self._require_equal_widths(data, line)
                raise
        return {name: pc.utf8_trim_whitespace(table[name]) for name in columns}

    def _iter_records(self, data: bytes, line: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its line number. Uses the slower `csv` module, for error messages and blank rows."""
        text = self._collapse_spaces(data).decode("utf-8-sig")
        quoting: Any = csv.QUOTE_MINIMAL if self._uses_quoting(data) else csv.QUOTE_NONE
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self._layout.delimiter, quoting=quoting)
        is_single_column = len(self._layout.columns) == 1
        for cells in reader:
            if len(cells) > 1 or (cells and (is_single_column or cells[0].strip())):
                yield line + reader.line_num, cells

    def _require_equal_widths(self, data: bytes, first_line: int) -> None:
        width = len(self._layout.columns)
        for line, cells in self._iter_records(data, first_line):
            if len(cells) != width and any(map(str.strip, cells)):
                raise DataError(
                    f"{self.name}, line {line} has {len(cells)} cells where {width} are expected: it starts with "
                    f"{cells[0][:40]!r}. The file is truncated, or the line is a note or has a stray delimiter or "
                    "quote. Correct or remove it."
                )

    def _require_closed_quotes(self, data: bytes, first_line: int) -> None:
        """Raise DataError on a stray quote, which would otherwise merge all rows up to the next quote into one cell."""
        reader = csv.reader(io.StringIO(data.decode(), newline=""), delimiter=self._layout.delimiter, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if reader.line_num > start:
                    raise DataError(
                        f"{self.name}, line {first_line + start} opens a quotation mark that does not close at the end "
                        "of a cell. Put that cell in quotes, and double the quotes inside it."
                    ) from error

    def _require_one_header(self, data: bytes, first_line: int) -> None:
        """Raise DataError if the header recurs, as in concatenated files. It would otherwise be read as a sample."""
        if self._header and (position := data.find(b"\n" + self._header)) >= 0:
            line = first_line + data.count(b"\n", 0, position) + 2
            raise DataError(f"{self.name}, line {line} repeats the header. Remove that line.")

    def _find_zero_padded_columns(self, data: bytes, line: int) -> set[str]:
        """Return the integer columns, not yet known to be zero-padded, that have a leading zero in the block `data`."""
        skipped = self._layout.fractional_columns | self._zero_padded_columns
        columns = [name for name, kind in self.kinds.items() if kind == "number" and name not in skipped]
        boundary = rf'[\s"\x{ord(self._layout.delimiter):02x}]'
        pattern = rf"(^|{boundary})0\d+({boundary}|$)"
        if not columns or not pc.match_substring_regex(pa.scalar(data, pa.large_binary()), pattern).as_py():
            return set()
        cells = pa.chunked_array(self._parse_strings(data, columns, line).values())
        is_padded = np.array(pc.match_substring_regex(cells, r"^0\d+$")).reshape(len(columns), -1)
        return set(compress(columns, is_padded.any(axis=1)))

    def _list_integer_columns(self) -> list[str]:
        """Return the columns that start with integers, and so may be a scale with a word. A wide table has none."""
        names = [name for name, kind in self.kinds.items() if kind == "number" and not self.has_fractions(name)]
        return names if len(names) <= _MAX_SCALE_COLUMNS else []

    def _scan_blocks(self) -> list[_Block]:
        padding_columns = [name for name in self._layout.columns if name not in self.kinds]
        first_column = next(iter(self.kinds))
        columns = list({first_column, *padding_columns, *self._registered_columns})
        scale_counts = (
            {} if "_blocks" in vars(self) else {name: Counter[str]() for name in self._list_integer_columns()}
        )
        blocks, parts = [], []
        offset, line, row = self._offset, self._layout.data_start_line, 0
        with self._open_stream(offset) as stream:
            while data := stream.read(BLOCK_BYTES):
                data += stream.readline()
                if b'"' in data and data.count(b'"') % 2:
                    data += _read_until_closing_quote(stream)
                size, line_count = len(data), int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                data = self._strip_footer(data)
                if re.search(rb"[^\r\n]", data):
                    self._require_one_header(data, line)
                    cells = self._parse_strings(data, list({*columns, *scale_counts}), line)
                    for name, counts in list(scale_counts.items()):
                        values = pc.value_counts(cells[name] if name in columns else cells.pop(name))
                        counts.update(dict(item.values() for item in values[: MAX_SCALE_LEVELS + 1].to_pylist()))
                        if len(counts) > MAX_SCALE_LEVELS:
                            del scale_counts[name]
                    if len(cells[first_column]) < line_count and b'"' in data and self._uses_quoting(data):
                        self._require_closed_quotes(data, line)
                    if any(pc.any(pc.not_equal(cells[name], "")).as_py() for name in padding_columns):
                        raise DataError(
                            f"{self.name} has values in a column that starts empty and has no name. Name it."
                        )
                    if "_blocks" not in vars(self):  # the first scan
                        self._zero_padded_columns |= self._find_zero_padded_columns(data, line)
                    blank_rows: tuple[int, ...] = ()
                    if pc.any(pc.equal(cells[first_column], "")).as_py():
                        records = enumerate(self._iter_records(data, line))
                        blank_rows = tuple(i for i, (_, record) in records if not any(map(str.strip, record)))
                    blocks.append(_Block(offset, len(data), line, row, len(cells[first_column]), blank_rows))
                    parts.append(cells)
                    row += len(cells[first_column])
                offset, line = offset + size, line + line_count
        if sum(block.n_rows - len(block.blank_rows) for block in blocks) == 0:
            raise DataError(f"{self.name} has no rows below its header.")
        self.kinds.update({name: "text" for name, counts in scale_counts.items() if has_words_beside_numbers(counts)})
        self._column_cache = {name: pa.concat_arrays([part[name] for part in parts]) for name in columns}
        return blocks

    @cached_property
    def _blocks(self) -> list[_Block]:
        return self._scan_blocks()

    def get_zero_padded_columns(self) -> set[str]:
        return self._zero_padded_columns if self._blocks else set()

    def get_blank_rows(self) -> list[int]:
        return [block.row + row for block in self._blocks for row in block.blank_rows]

    def _get_dropped_rows(self, rows: Sequence[int]) -> Sequence[int]:
        return () if self.keep_blank_rows else rows

    def _get_row_offsets(self) -> list[int]:
        sizes = [block.n_rows - len(self._get_dropped_rows(block.blank_rows)) for block in self._blocks]
        return [0, *np.cumsum(sizes).tolist()]

    @property
    def n_rows(self) -> int:  # type: ignore[override]
        return self._get_row_offsets()[-1]

    def has_fractions(self, name: str) -> bool:
        return name in self._layout.fractional_columns

    def estimate_distinct_ratio(self, name: str) -> float:
        return self._layout.distinct_ratios[name]

    def get_boundaries(self) -> list[int]:
        return [0, self.n_rows] if self._file.is_compressed or self._encoding else sorted(set(self._get_row_offsets()))

    def register_columns(self, columns: Sequence[str]) -> None:
        self._registered_columns.update(columns)

    def read_column(self, name: str) -> np.ndarray:
        if name not in self._column_cache:
            self._registered_columns.add(name)
            self._blocks = self._scan_blocks()
        return parse_key_column(_drop_rows(self._column_cache[name], self._get_dropped_rows(self.get_blank_rows())))

    def describe_row(self, row: int) -> str:
        index, local_row = locate_row(self._get_row_offsets(), row)
        block = self._blocks[index]
        with self._open_stream(block.offset) as stream:
            lines = [line for line, _ in self._iter_records(stream.read(block.size), block.line)]
        return f"{self.name}, line {np.delete(lines, list(self._get_dropped_rows(block.blank_rows)))[local_row]}"

    def read_batches(
        self, columns: list[str], start: int, stop: int, size: int, text: Collection[str] = ()
    ) -> Iterator[ColumnBatch]:
        row_offsets = self._get_row_offsets()
        if not (block_ranges := find_overlapping_parts(row_offsets, start, stop)):
            return
        position = self._blocks[block_ranges[0][0]].offset
        with self._open_stream(position) as stream:
            for i, low, high in block_ranges:
                block = self._blocks[i]
                stream.read(block.offset - position)
                position = block.offset + block.size
                table = self._parse_typed(stream.read(block.size), columns, text, block, row_offsets[i])
                if len(table[columns[0]]) != row_offsets[i + 1] - row_offsets[i]:
                    raise DataError(f"{self.name} changed while it was being read. Run again once it is complete.")
                for offset in range(low, high, size):
                    yield {column: cells.slice(offset, min(size, high - offset)) for column, cells in table.items()}

    def _parse_typed(
        self, data: bytes, columns: list[str], text: Collection[str], block: _Block, first_row: int
    ) -> dict[str, pa.Array]:
        dropped_rows = self._get_dropped_rows(block.blank_rows)
        try:
            table = self._parse_block(data, {c: pa.string() if c in text else pa.float64() for c in columns})
            return {column: _drop_rows(cells, dropped_rows) for column, cells in table.items()}
        except pa.ArrowInvalid:
            strings = {
                c: _drop_rows(cells, dropped_rows)
                for c, cells in self._parse_strings(data, columns, block.line).items()
            }

        def parse_column(column: str) -> pa.Array:
            return parse_numbers(
                strings[column], column, lambda row: self.describe_row(first_row + row), self._layout.decimal
            )

        return {column: strings[column] if column in text else parse_column(column) for column in columns}


def _read_until_closing_quote(stream: io.BufferedReader) -> bytes:
    """Read lines until a quoted cell closes. An unpaired quote, as in 5", never closes, so the search is bounded."""
    lines = []
    for line in islice(stream, 1000):
        lines.append(line)
        if line.count(b'"') % 2:
            break
    return b"".join(lines)


def _drop_rows(cells: Any, dropped: Sequence[int]) -> Any:
    return cells.take(np.delete(np.arange(len(cells)), list(dropped))) if dropped else cells
