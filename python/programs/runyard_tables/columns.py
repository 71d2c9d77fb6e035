"""Gives columns their types, as inferred or as an MLTable declares them."""

from __future__ import annotations

import re
import unicodedata
from typing import Any, Iterable

from . import parsing
from .errors import TableError, Unsupported
from .parsing import Ambiguous, Values

_BOOLEANS = {"true": True, "false": False}
_DECLARED_BOOLEANS = {**_BOOLEANS, "1": True, "0": False, "yes": True, "no": False}
_SAMPLE_ROWS = 2000
# As in the codes 07 and 008.45, but not the padded 09.5.
_LEADING_ZERO = re.compile(r"(?m)^[-+]?0(?:0|\d+$)")
# As in +4912345 and +33 612 345 678. Gains and losses are signed too, but some of them are short or negative.
_PHONE_NUMBER = re.compile(r"\+?\d(?:\s?\d){6,}")
# A currency, a percent sign, a unit, or an accountant's way to write a negative number.
_DECORATION = re.compile(r"^[-(]?[$€£¥₹] ?|^\(|\)$|-$| ?[$€£¥₹%]$| [A-Za-z°]{1,3}$")
# So few whole amounts, such as 8 GB and 16 GB, serve as labels.
_MAX_AMOUNT_LABELS = 20


class Notation:
    """How one table writes its values. Columns that leave no doubt settle the doubts of the others."""

    def __init__(self, text_columns: Iterable[Any] = (), semicolons: bool = False) -> None:
        self._semicolons = semicolons
        fitting = [Values(column.iloc[:: len(column) // _SAMPLE_ROWS + 1]).marks for column in text_columns]
        # Spreadsheets put semicolons between fields where a comma is the decimal mark. Elsewhere 3,10 may be a label.
        shown = [mark for mark in (".," if semicolons else ".") if [mark] in fitting]
        self.decimal = shown[0] if len(shown) == 1 else None
        # How each column was read, for whoever has to read more of its values.
        self.decimals: dict[str, str | None] = {}
        self.date_formats: dict[str, list[str]] = {}
        self.booleans: dict[str, dict[str, bool]] = {}
        self.declared_strings: set[str] = set()

    def infer(self, column: Any) -> Any:
        """The column itself if it is text."""
        values = Values(column)
        if not values.texts:
            return column if any(column.dropna()) else values.column([], "float64")
        if all(text.lower() in _BOOLEANS for text in values.texts):
            return values.column([_BOOLEANS[text.lower()] for text in values.texts], object).infer_objects()
        if values.marks:
            numbers = self._inferred_numbers(values)
            return column if numbers is None else numbers
        formats = parsing.date_formats(values)
        if formats:
            return self._dates(values, formats)
        _refuse_decorated_numbers(values)
        return column

    def _inferred_numbers(self, values: Values) -> Any:
        """None for codes and labels that only look like numbers."""
        lines = "\n".join(values.texts)
        if _LEADING_ZERO.search(lines):
            return None
        if "+" in lines and all(map(_PHONE_NUMBER.fullmatch, values.texts)):
            return None
        numbers = self._numbers(values)
        if values.marks == [","]:
            merges = len(set(numbers)) < len(set(values.texts))
            if merges and not self._semicolons:
                return None
            if merges or not self._semicolons:
                raise Ambiguous(
                    f"`{max(values.texts, key=len)}` in the column `{values.name}` may be a label or a number with a"
                    " decimal comma. Declare the column a `string` or a `float` under convert_column_types in an"
                    " MLTable, or write numbers with a decimal point."
                )
        if isinstance(numbers[0], float):
            return values.column(numbers, "float64")
        # Longer ones are identifiers.
        return whole_numbers(values.column(numbers, "Int64")) if max(map(abs, numbers)) < 2**63 else None

    def _numbers(self, values: Values) -> list[Any]:
        self.decimals[values.name] = values.marks[0] if len(values.marks) == 1 else self.decimal
        return parsing.parse_numbers(values, self.decimal, doubtful=".," if self._semicolons else ",")

    def _dates(self, values: Values, formats: list[str]) -> Any:
        dates = parsing.parse_dates(values, formats)
        self.date_formats[values.name] = formats
        return values.column(dates, dates.dtype)

    def convert(self, column: Any, declared: Any) -> Any:
        """`declared` is an MLTable's `column_type`: a name, or a name with options."""
        kind, options = next(iter(declared.items())) if isinstance(declared, dict) and declared else (declared, None)
        options = options if isinstance(options, dict) else {}
        if kind == "datetime" and column.dtype.kind == "M":
            return column
        if kind in ("int", "float") and column.dtype.kind in "biuf":
            return _as_number(column, kind)
        text = column.astype(object).map(str, na_action="ignore").astype(object).where(column.notna(), None)
        if kind == "string":
            self.declared_strings.add(column.name)
            return text
        values = Values(text)
        if kind in ("int", "float"):
            numbers = self._numbers(values)
            whole = all(isinstance(number, int) and abs(number) < 2**63 for number in numbers)
            return _as_number(values.column(numbers, "Int64" if whole else "float64"), kind)
        if kind in ("boolean", "bool"):
            self.booleans[column.name] = _meanings(text, options)
            return text.map(self.booleans[column.name]).infer_objects()
        if kind == "datetime":
            formats = options.get("formats") or parsing.date_formats(values, bare=True) or []
            return self._dates(values, [formats] if isinstance(formats, str) else formats)
        raise Unsupported(f"`{column.name}` has the type `{kind}`", "Use int, float, string, boolean or datetime")


def whole_numbers(column: Any) -> Any:
    """With gaps they are floats, as in pandas, unless a float would round them."""
    if column.notna().all():
        return column.astype("int64")
    floats = column.astype("Int64").astype("float64")
    return column.astype("Int64") if (floats.abs() >= 2**53).any() else floats


def _as_number(column: Any, kind: str) -> Any:
    if kind == "float":
        return column.astype("float64")
    if column.dtype.kind == "f":
        present = column.dropna()
        misfits = present[(present % 1 != 0) | (present.abs() >= 2**63)]
        if len(misfits):
            raise TableError(
                f"`{misfits.iloc[0]}` in the column `{column.name}` is not an int. Correct it or the type."
            )
    return whole_numbers(column)


def _meanings(text: Any, options: dict[str, Any]) -> dict[str, bool]:
    """Of the values in a column that is declared boolean."""
    words = {str(value).lower(): True for value in options.get("true_values") or []}
    words.update({str(value).lower(): False for value in options.get("false_values") or []})
    mismatch = _BOOLEANS.get(str(options.get("mismatch_as")).lower())
    meanings = {}
    for value in text.dropna().unique():
        word = value.strip().lower()
        meaning = (words or _DECLARED_BOOLEANS).get(word, None if word in parsing.MISSING else mismatch)
        if meaning is not None:
            meanings[value] = meaning
        elif word not in parsing.MISSING:
            raise TableError(f"`{value}` in the column `{text.name}` is not a boolean. Correct the value or the type.")
    return meanings


def _refuse_decorated_numbers(values: Values) -> None:
    texts = values.texts
    if not all(parsing.is_number(_DECORATION.sub("", unicodedata.normalize("NFKC", text))) for text in texts):
        return
    if len(texts) <= _MAX_AMOUNT_LABELS and all(re.fullmatch(r"\d+ \w+", text) for text in texts):
        return
    example = next((f"`{text}`" for text in texts if not parsing.is_number(text)), "both decimal points and commas")
    raise Ambiguous(
        f"The column `{values.name}` looks like numbers, but holds {example}. Write them plainly, as in -1234.5, or"
        " declare the column a `string` under convert_column_types in an MLTable."
    )
