"""Numbers and headers as spreadsheets save them and people type them."""

import re
import unicodedata
from collections.abc import Iterable

_NOISE = re.compile(r"^([+-]?)\s*[$€£¥]\s*|\s*[$€£¥]$|(?<=\d)[\s'’](?=\d{3}(?!\d))")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER = {".": ",", ",": "."}


def _bare(text: str) -> str:
    """Without a currency sign, or spaces between thousands."""
    text = text.replace("−", "-")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    return _NOISE.sub(r"\1", text)


def decimal_mark(texts: Iterable[str]) -> tuple[str | None, str | None]:
    """The mark of the first number that shows it, or else a number such as 1,200 that does not."""
    unclear = None
    for text in texts:
        digits = _bare(text).rstrip("% ")
        marks = [character for character in digits if character in ".,"]
        if not marks:
            continue
        if not _GROUPED[marks[-1]].fullmatch(digits):
            return marks[-1], None
        if len(marks) > 1:
            return _OTHER[marks[-1]], None
        unclear = unclear or text
    return None, unclear


def parse_number(text: str, mark: str) -> float:
    """Read 1,234.5, $12, 5% or 1/3. Anything else is NaN."""
    if "/" in text:
        numerator, _, denominator = (part.strip() for part in text.partition("/"))
        is_fraction = numerator.isdecimal() and denominator.isdecimal() and float(denominator) > 0
        return float(numerator) / float(denominator) if is_fraction else float("nan")
    text = _bare(text)
    whole, point, rest = text.removesuffix("%").rstrip().partition(mark)
    if _GROUPED[_OTHER[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER[mark], "")
    digits = whole + "." * len(point) + rest
    if _OTHER[mark] in whole or not _PLAIN.fullmatch(digits):
        return float("nan")
    return float(digits) / (100 if text.endswith("%") else 1)


def column_key(name: str) -> str:
    """Headers match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()
