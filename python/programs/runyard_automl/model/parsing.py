"""The table reader's parser. A saved model has a copy of that file in place of this one."""

from runyard_tables.parsing import ISO, ParseError, Values, parse_dates, parse_numbers

__all__ = ["ISO", "ParseError", "Values", "parse_dates", "parse_numbers"]
