"""Read delimited text as spreadsheets save it, and write it so that they keep text as text."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

_PREAMBLE_LINES = 50


def read_rows(
    path: Path, starts_table: Callable[[list[str]], bool], expected: str, delimiters: str = ",;\t|"
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and trimmed cells, from the first row that `starts_table`, without blank rows."""
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error

    def parse(text: Iterable[str], delimiter: str) -> Any:
        return csv.reader(text, delimiter=delimiter, skipinitialspace=True)

    try:
        for skipped, line in enumerate(lines[:_PREAMBLE_LINES]):
            for delimiter in delimiters:
                if starts_table([cell.strip() for cell in next(parse([line], delimiter), [])]):
                    reader = parse(lines[skipped:], delimiter)
                    for row in reader:
                        cells = [cell.strip() for cell in row]
                        if any(cells):
                            yield skipped + reader.line_num, cells
                    return
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from error
    raise ValueError(f"{path} has no {expected} in its first {_PREAMBLE_LINES} lines")


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
            for cell in row
        )
    return text.getvalue()
