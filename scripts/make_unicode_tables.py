"""Writes src/text/unicode_tables.inc. Needs the packages in tests/requirements.txt.

Quire's ids must equal those of `tokenizers`, whose parts were built from different versions of Unicode. So the
normalization tables come from Python's `unicodedata`, less the characters that are too new for `tokenizers`, and the
tables of lower case and punctuation record what `tokenizers` does to each character.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

OUTPUT = Path(__file__).resolve().parents[1] / "src" / "text" / "unicode_tables.inc"
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # decomposed by arithmetic
CHARACTERS = [chr(c) for c in range(1, 0x30000) if not 0xD800 <= c < 0xE000 and c not in HANGUL_SYLLABLES]
NFD = normalizers.NFD().normalize_str
NFKD = normalizers.NFKD().normalize_str


def canonical() -> Iterator[str]:
    for c in CHARACTERS:
        if c != (parts := unicodedata.normalize("NFD", c)) and NFD(c) == parts:
            yield c + parts


def compatible() -> Iterator[str]:
    for c in CHARACTERS:
        if unicodedata.normalize("NFD", c) != (parts := unicodedata.normalize("NFKD", c)) and NFKD(c) == parts:
            yield c + parts


def compositions() -> Iterator[str]:
    for c in (record[0] for record in canonical()):
        if unicodedata.normalize("NFC", c) == c:
            yield c + "".join(chr(int(part, 16)) for part in unicodedata.decomposition(c).split())


def combining_classes() -> Iterator[str]:
    classes: dict[int, str] = {}
    for c in filter(unicodedata.combining, CHARACTERS):
        between_highest_and_lowest = f"\u0345{c}\u0334"
        if NFD(between_highest_and_lowest) == unicodedata.normalize("NFD", between_highest_and_lowest):
            classes[unicodedata.combining(c)] = classes.get(unicodedata.combining(c), "") + c
    return (chr(number) + members for number, members in sorted(classes.items()))


def lower_case() -> Iterator[str]:
    lower = normalizers.Lowercase().normalize_str
    return (c + lower(c) for c in CHARACTERS if lower(c) != c)


def punctuation() -> Iterator[str]:
    without = pre_tokenizers.Punctuation("removed").pre_tokenize_str
    yield "".join(c for c in CHARACTERS if not without(c))


def table(name: str, comment: str, records: Iterable[str]) -> str:
    lines = [""]
    for c in "".join(record + "\0" for record in records):
        escape = f"\\x{ord(c):X}" if c != "\0" else "\\0"
        if len(lines[-1] + escape) > 112:
            lines.append("")
        lines[-1] += escape
    body = "\n".join(f'  U"{line}"' for line in lines)
    return f"\n// {comment}\nconstexpr std::u32string_view {name} =\n{body}sv;\n"


def main() -> None:
    OUTPUT.write_text(
        "// Written by scripts/make_unicode_tables.py. Each table is a list of records that end in a zero.\n"
        + table("kCanonical", "A character, then its full canonical decomposition.", canonical())
        + table("kCompatible", "A character, then its compatibility decomposition where that differs.", compatible())
        + table("kCompositions", "A character, then the two that compose to it.", compositions())
        + table("kCombiningClasses", "A class, then its members.", combining_classes())
        + table("kLowerCase", "A character, then its lower case.", lower_case())
        + table("kPunctuation", "What the Punctuation pre-tokenizer splits at.", punctuation())
    )


if __name__ == "__main__":
    main()
