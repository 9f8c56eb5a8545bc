"""Numbers in a tracker's table."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"[1-9][.,][0-9]{3}")
_ABSENT = ("", "nan", "none", "null", "na", "n/a", "<na>")
_SPREADSHEET_DIGITS = 10**11  # from here a spreadsheet saves 7.34003E+18


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_absent(cell: str) -> bool:
    return cell.lower() in _ABSENT


def require_no_thousands(cells: Collection[str]) -> None:
    """Among whole pixels, 1.234 or 1,234 may be a spreadsheet's way to write 1234."""
    marked = [cell for cell in cells if "." in cell or "," in cell]
    if marked and len(marked) < len(cells) and all(_THOUSANDS.fullmatch(cell) for cell in marked):
        raise ValueError(f"{min(marked)} may be thousands or a fraction; save the numbers with no thousands separator")


def real(cell: str, role: str) -> float:
    value = float(cell.replace(",", ".")) if is_number(cell) else math.nan
    if not abs(value) < 1e100:  # so that sums stay finite
        raise ValueError(f"expected a number as the {role}, got {cell!r}")
    return value


def whole(cell: str, role: str) -> int:
    """Exact, however long."""
    if cell.isascii() and cell.isdecimal() and len(cell) < 100:
        return int(cell)
    value = Decimal(cell.replace(",", ".")) if is_number(cell) else None
    if value is None or value != value.to_integral_value():
        raise ValueError(f"expected a whole number as the {role}, got {cell!r}")
    cut_short = abs(value) >= _SPREADSHEET_DIGITS and int(value.as_tuple().exponent) > 0
    was_a_float = abs(value) >= 2**53 and not cell.lstrip("+-").isdecimal() and float(value) == value
    if cut_short or was_a_float:
        raise ValueError(
            f"the {role} {cell} has been rounded, so different ones may look the same; save it as an integer"
        )
    return int(value)
