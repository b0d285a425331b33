"""The encoding of a text file. `charset-normalizer` detects it, and an unsure result is refused."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
WESTERN = "cp1252"
# The detector rates `São` and `Săo` alike, so a decoding counts only if it is spelled as some
# language is. These are the letters beyond ASCII of each language, by code page.
WESTERN_ALPHABETS = {
    "French": r"[âéêëô]|œ(?=[iu])|è(?![kn][aiou]|[aeiou])|à\b|ç(?=[aou])|(?<=[aeou])ï|î(?=[lmnt])"
    r"|(?<=o)ù|û(?=[lmnrt])",
    "Spanish": "[áéíóúü]|ñ(?=[aeiouáéíóú])",
    "Portuguese": "[àáâéêíóôú]|ç(?=[aouãõ])|õ(?=e)|ã(?=[eo])|(?<=[çhm])ã",
    "Catalan": "[àéíïòóúü]|ç(?![b-z])|ç(?=[ou])|è(?=[^aeiouíák])",
    "Italian": r"[àèéìòù]\b",
    "German": "[äöüßé]",
    "Dutch": "é|(?<=[aeiou])[ëïöü]",
    "Swedish, Finnish": "[åäöé]",
    "Danish, Norwegian": r"[åøé]|æ(?![aeiou]\b)",
    "Icelandic": r"[áéíóúöð]|æ(?![aeou])|\bþ",
}
CENTRAL_ALPHABETS = {
    "Polish": "[ąćęłóśżź]|ń(?![aeiouy])",
    "Czech, Slovak": r"[áäďéěíľňóôřšťúůýž]|č(?!s)(?:\B|(?<=\w\w))",
    "Croatian, Slovene": r"[ćđšž]|č(?!s)(?:\B|(?<=\w\w))",
    "Hungarian": "[áéíóöúüű]|ő(?!es)",
    "Romanian": "[âîşţ]|ă(?!o)",
}
ALPHABETS = {
    **dict.fromkeys((WESTERN, "mac_roman", "cp850"), WESTERN_ALPHABETS),
    **dict.fromkeys(("cp1250", "iso8859_2"), CENTRAL_ALPHABETS),
    "cp1254": {"Turkish": "[âçğıîöşûü]"},
    "cp1257": {"Lithuanian": "[ąčęėįšųūž]", "Latvian": "[āčēģīķļņšūž]", "Estonian": "[äõöüšž]"},
}
# For the code pages of other scripts, what their text does not hold.
MISSPELLINGS = {
    **dict.fromkeys(
        ("cp1251", "koi8_r", "cp866"),
        r"[a-z][а-я]|[а-я][a-z]|[─-▓]|\b[ъыь]\w|йй|ъ\b|\bй[^о\W]|^[^а-я]*$",
    ),
    "cp1253": r"[a-z][α-ω]|[α-ω][a-z]|ς\w|ΰ",
    "cp1255": r"[a-z][א-ת]|[א-ת][a-z]|[ךםןףץ]\w",
    "cp1256": "[a-zà-ü][ء-ْ]|[ء-ْ][a-zà-ü]",
    "cp874": "[ฃฅฦ฿๐-๛]|[a-z][ะ-ฺ็-๎]",
    "euc_kr": "[一-鿿]",
    **dict.fromkeys(("cp932", "euc_jp"), r"^[^ぁ-ヶ]*[\uff61-\uff9f]|[\ue000-\uf8ff]"),
    **dict.fromkeys(("gb18030", "cp950"), r"[\ue000-\uf8ff]"),
}
WORD = re.compile(r"[^\W\d_ªºµ²³¹¼½¾]+")
STRAY_SYMBOL = re.compile(
    r"[\x80-\x9f¤¦¨¬¯¶¸ˆ˜ˇ˘˙˛˝─-▓]|[A-Za-z][¡£¥§¹¼¾¿±‡‰‚„]|[ªº³¹¼¾†‡][a-z]|[ŁĄ] ?\d"
    r"|[A-Za-z][©™“”€«»][^\W\d]|[«»•“”§]{3}|[^\0-\x7f]{6}"
)
FIELD_END = re.compile(rb'[,;\t\r\n"<>]')
MAX_SAMPLE_BYTES = 100_000
MAX_CHAOS = 0.15
MAX_MISSPELLED = 0.1  # of the words beyond ASCII, for names and typing errors
MIN_WORDS = 3  # beyond ASCII, to tell Western from its twins
# By how much the detector's best result must beat the next one.
CHAOS_MARGIN, COHERENCE_MARGIN = 0.03, 0.15
SAVE_AS_UTF8 = 'save it as UTF-8 (in Excel, as "CSV UTF-8" or .xlsx)'


class EncodingError(ValueError):
    """The encoding cannot be told. The message says why, and what to do."""


def detect_encoding(file: BinaryIO) -> tuple[str, int]:
    """The encoding of a seekable file, and the length of its byte-order mark."""
    head = file.read(1024)
    marked = next((mark for mark in BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    if marked and marked != codecs.BOM_UTF8:
        return BYTE_ORDER_MARKS[marked], len(marked)
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le", 0
    file.seek(0)
    if not (sample := _sample(_legacy_lines(file))):
        return "utf-8", len(marked)
    if b"\0" in head:
        raise EncodingError("this is not a text file; save it as UTF-8")
    match _candidates(sample):
        case [encoding]:
            return encoding, 0
        case [first, second, *_]:
            pairs = zip(sample.decode(first).split(), sample.decode(second).split(), strict=False)
            one, other = next((pair for pair in pairs if pair[0] != pair[1]), (first, second))
            doubt = f"it can be read in two ways, as '{one[:30]}' or as '{other[:30]}'"
        case _:
            doubt = "its encoding cannot be told, or it mixes several"
    raise EncodingError(f"it is not UTF-8, and {doubt}; {SAVE_AS_UTF8}")


def likeliest_code_page(data: bytes) -> str:
    """For text that cannot be refused, such as a web page. Browsers fall back on Western too."""
    found = _candidates(_sample([data]))
    return WESTERN if WESTERN in found or not found else found[0]


def _legacy_lines(file: BinaryIO) -> Iterator[bytes]:
    """The lines that are not UTF-8. It is an error if other lines are, beyond plain ASCII."""
    utf8 = legacy = 0
    for number, line in enumerate(file, 1):
        if line.isascii():
            continue
        try:
            line.decode()
            utf8 = utf8 or number
        except UnicodeDecodeError:
            legacy = legacy or number
            yield line
        if utf8 and legacy:
            raise EncodingError(
                f"it mixes encodings: line {utf8} is UTF-8, and line {legacy} is not; "
                "retype the line that looks wrong in an editor, and save the file as UTF-8"
            )


def _sample(lines: Iterable[bytes]) -> bytes:
    """The fields that are not ASCII. Paths, numbers and base64 would only dilute them."""
    fields: dict[bytes, None] = {}
    size = 0
    for line in lines:
        for field in FIELD_END.split(line) if size < MAX_SAMPLE_BYTES else ():
            if size < MAX_SAMPLE_BYTES and not field.isascii() and field not in fields:
                size += len(field)
                fields[field] = None
    return b" ".join(fields)


def _candidates(sample: bytes) -> list[str]:
    """The code pages that fit, best first: one for each different text."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        sample,
        steps=1,
        chunk_size=len(sample),
        threshold=1,
        cp_isolation=[*ALPHABETS, *MISSPELLINGS],
        preemptive_behaviour=False,
    )
    latin: list[str] = []
    others = []
    for match in matches:
        text, names = str(match), match.could_be_from_charset
        latin += [name for name in ALPHABETS if name in names and _is_latin(name, text)][:1]
        if match.chaos < MAX_CHAOS and _is_other_script(match.encoding, text):
            others.append(match)
    if WESTERN in latin:
        return [WESTERN, *(name for name in latin if _rivals_western(name, sample))]
    return latin + [
        match.encoding
        for match in others
        if match.chaos < others[0].chaos + CHAOS_MARGIN
        and match.coherence > others[0].coherence - COHERENCE_MARGIN
    ]


def _rivals_western(code_page: str, sample: bytes) -> bool:
    """Western is by far the commonest, so only its near twins leave a doubt."""
    words = _words(sample.decode(WESTERN))
    is_one_letter = sum(byte > 0x7F for byte in sample) == 1
    if code_page not in ("cp1250", "cp1254", "cp1257") or (code_page == "cp1257" and is_one_letter):
        return False
    theirs = _misspelled(_words(sample.decode(code_page)), code_page)
    return len(words) < MIN_WORDS or theirs < _misspelled(words, WESTERN)


def _is_latin(code_page: str, text: str) -> bool:
    """Whether `text` is spelled as one language is. Western words may each be in another."""
    words = _words(text)
    if STRAY_SYMBOL.search(text) or any(map(_has_odd_case, words)):
        return False
    no_ascii = [len(word) for word in words if len(word) > 1 and not re.search("[A-Za-z]", word)]
    if len(words) < 2 * len(no_ascii) or max(no_ascii, default=0) > 4:
        return False
    if code_page == WESTERN:
        return sum(_misspelled({word}, WESTERN) for word in words) <= MAX_MISSPELLED * len(words)
    return bool(words) and _misspelled(words, code_page) <= MAX_MISSPELLED * len(words)


def _misspelled(words: set[str], code_page: str) -> int:
    """How many of the words do not fit the language that fits best."""
    lowered = [word.replace("İ", "i").lower() for word in words]
    return min(
        sum(not re.fullmatch(f"(?>(?:[a-z]|{letters})+)", word) for word in lowered)
        for letters in ALPHABETS[code_page].values()
    )


def _is_other_script(code_page: str, text: str) -> bool:
    """Whether `text` has words of another script, and not just odd letters among Latin ones."""
    if code_page not in MISSPELLINGS or re.search(MISSPELLINGS[code_page], text):
        return False
    runs = [len(run) for run in re.findall(r"[^\0-\x7f]+", text)]
    words = _words(text)
    return sum(runs) > 2 * runs.count(1) and bool(words) and not any(map(_has_odd_case, words))


def _words(text: str) -> set[str]:
    return {word for word in WORD.findall(text) if not word.isascii()}


def _has_odd_case(word: str) -> bool:
    """A capital beyond ASCII after a small letter, as in `cafÃ`."""
    return any(a.islower() and b.isupper() and not b.isascii() for a, b in zip(word, word[1:]))  # noqa: B905, RUF007
