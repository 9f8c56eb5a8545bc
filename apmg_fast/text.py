"""Keep users' names as text, wherever they are stored or shown."""

from __future__ import annotations

import re
import unicodedata

# Controls, line separators, overrides of the writing direction, and the bytes of a name that is not UTF-8.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def label(text: str) -> str:
    r"""A file's or a cell's name as valid Unicode, with `\xe9` for a byte that is not UTF-8.

    macOS stores accents apart from their letters; the same name must stay one identity.
    """
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))


def printable(text: str) -> str:
    r"""One line that a terminal shows and does not obey: an escape becomes `\x1b`."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode().replace("udc", "x"), text)
