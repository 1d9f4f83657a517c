"""Numbers that are written with a currency, a unit or thousands separators."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder, factorize_cells, list_sample_texts
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS, has_words_beside_numbers
from tmlc_dist.errors import DataError

_SYMBOL = r"[A-Z]{0,3}[$£¥\u20a0-\u20c0]"
# The ISO 4217 codes of the most traded currencies. Any three letters would also match "SKU 1234".
_CODE = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|NZD|PEN|"
    "PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_AMOUNT = re.compile(
    rf"(?P<sign>[(+\-−]?) ?(?:(?P<prefix>{_SYMBOL}|{_CODE}|Rs\.?|kr\.?) ?(?P<inner_sign>[(+\-−]?))?"
    rf"(?P<number>[.,]?\d(?:[.,'’ ]?\d)*) ?(?P<suffix>{_SYMBOL}|[%‰]|°?[^\W\d_]{{1,8}}[23]?(?:/\w+)?|°)?(?P<end>[)\-]?)"
)
_NUMBER_BY_DECIMAL = {
    decimal: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:([{group}'’ ])\d{{2,3}}(?=\2))*[{group}'’ ]\d{{3}})([{decimal}]\d+)?")
    for decimal, group in (".,", ",.")
}
_POINT_UNITS = ("$", "£", "¥", "₹", "USD", "US$", "GBP", "INR", "JPY")  # whose locales write a decimal point
_MAX_CATEGORY_COUNT = 12  # so few whole numbers with a word, such as 1st or "5 mg", are categories


class _Amount(NamedTuple):
    unit: str
    readings: dict[str, float]  # by decimal mark. "1,234" has two


@dataclass(frozen=True)
class AmountEncoder(ColumnEncoder):
    """A cell without a unit is in `unit`. A cell with another is an error, since nothing is converted."""

    unit: str = ""
    decimal: str | None = field(default=None, compare=False)  # decides only cells that have two readings

    kind = "amount"
    description = "amounts, without their unit"
    spec_key = "amounts"
    example_value = 0
    detection_priority = 3

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        texts = set(list_sample_texts(sample))
        amounts = {text: amount for text in texts if (amount := _parse_amount(text))}
        units = {amount.unit for amount in amounts.values()}
        has_no_unit = sum(not amount.unit for amount in amounts.values()) > 0.9 * len(amounts)
        if len(amounts) <= (0.9 if has_no_unit else 0.5) * len(texts):
            return None
        values, codes = factorize_cells(sample, NUMERIC_MISSING_TOKENS)
        counts = dict(zip(values, np.bincount(codes).tolist(), strict=True))
        if has_words_beside_numbers({text: 0 if text in amounts else counts[text] for text in texts}):
            return None  # a scale, such as $20k, $30k, $50k+, or doses beside "placebo"
        if has_no_unit:
            pattern = r"\d[.,'’ ]\d{3}[.,'’ ]\d|\d['’ ]\d{3}|^\([\d.]+\)$|\d-$"
        elif len(amounts) <= _MAX_CATEGORY_COUNT:
            pattern = rf"{_SYMBOL}|{_CODE}|%|\d[.,'’ ]\d"
        else:  # several units without a space are codes, such as the seats 12A and 12B
            pattern = rf"{_SYMBOL}|{_CODE}|%|\d[.,'’ ]" if len(units - {""}) > 1 else ""
        return cls(column) if any(re.search(pattern, text) for text in amounts) else None

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        units = Counter(amount.unit for amount in _parse_first_batch(batches) if amount.unit)
        unit = max(units, key=units.__getitem__, default="")
        encoder = replace(self, unit=unit, decimal="." if unit in _POINT_UNITS else None)
        return encoder.adapt_format(batches, dialect)

    def adapt_format(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        marks = Counter(next(iter(a.readings)) for a in _parse_first_batch(batches) if len(a.readings) == 1)
        default = self.decimal or dialect.decimal
        return replace(self, decimal=max(marks, key=marks.__getitem__, default=default))

    def parse_values(self, cells: Cells) -> np.ndarray:
        values, codes = factorize_cells(cells, NUMERIC_MISSING_TOKENS)
        return np.asarray(np.array(values, object)[codes])

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        values, codes = factorize_cells(cells, NUMERIC_MISSING_TOKENS)
        numbers = np.empty(len(values))
        for index, value in enumerate(values):
            try:
                numbers[index] = self._parse_number(value) if isinstance(value, str) else value
            except ValueError as error:
                row = describe_row(int((codes == index).argmax()))
                raise DataError(f"{row}, column {self.column!r}: {value[:60]!r} {error}") from None
        return numbers[codes, None]

    def _parse_number(self, text: str) -> float:
        if (amount := _parse_amount(text)) is None:
            raise ValueError(
                "is not an amount. Correct the cell or empty it. For training, the column can also be a --category, "
                "or be left out with --ignore."
            )
        if amount.unit.casefold() not in ("", self.unit.casefold()):
            raise ValueError(
                f"is in {amount.unit!r}, but the column is {f'in {self.unit!r}' if self.unit else 'without a unit'}. "
                "Convert mixed currencies or units to one."
            )
        if len(readings := set(amount.readings.values())) == 1:
            return readings.pop()
        if self.decimal is None:
            raise ValueError("has either decimals or thousands. Name the decimal mark with --decimal '.' or ','.")
        return amount.readings[self.decimal]

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"unit": self.unit}


def _parse_first_batch(batches: Iterable[Cells]) -> list[_Amount]:
    """Parse the first batch that has a value."""
    texts = next(filter(None, map(list_sample_texts, batches)), [])
    return list(filter(None, map(_parse_amount, texts)))


def _parse_amount(text: str) -> _Amount | None:
    if len(text) > 60 or not (match := _AMOUNT.fullmatch(text)):
        return None
    marks = match["sign"] + (match["inner_sign"] or "") + match["end"]
    if marks not in ("", "+", "-", "−", "()"):  # accountants write a negative amount in parentheses
        return None
    sign, readings = 1 if marks in ("", "+") else -1, {}
    for decimal, pattern in _NUMBER_BY_DECIMAL.items():
        if pattern.fullmatch(match["number"]):
            readings[decimal] = sign * float(re.sub(rf"[^\d{decimal}]", "", match["number"]).replace(",", "."))
    unit = " ".join(filter(None, (match["prefix"], match["suffix"])))
    return _Amount(unit.removesuffix("s") if len(unit) > 3 else unit, readings) if readings else None
