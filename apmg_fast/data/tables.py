"""Read delimited text as spreadsheets save it, and write it so that they keep text as text."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from apmg_fast.text import printable

_PREAMBLE_LINES = 50


def read_rows(
    path: Path,
    starts_table: Callable[[list[str]], bool],
    expected: str,
    delimiters: str = ",;\t|",
    titles: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and trimmed cells, from the first row that `starts_table`, without blank rows.
    With `titles`, the lines above it come first, split in the same way."""
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error

    def split(text: Iterable[str], delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield skipped + reader.line_num, cells

    try:
        for skipped, line in enumerate(lines[:_PREAMBLE_LINES]):
            for delimiter in delimiters:
                if any(starts_table(cells) for _, cells in split([line], delimiter, skipped)):
                    for number, title in enumerate(lines[:skipped] if titles else ()):
                        yield from split([title], delimiter, number)
                    yield from split(lines[skipped:], delimiter, skipped)
                    return
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from error
    raise ValueError(f"{path} has no {expected} in its first {_PREAMBLE_LINES} lines")


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return printable(f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell)


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, and controls are spelt out."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return text.getvalue()
