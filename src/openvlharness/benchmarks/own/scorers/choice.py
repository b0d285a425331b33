"""Multiple choice: the option that a reply picks, by its letter or in its words."""

from __future__ import annotations

import re
import string

from openvlharness.base.english import UNSURE, denied, denied_by_words, sentences, words
from openvlharness.benchmarks.own.scorers.replies import passages
from openvlharness.benchmarks.own.scorers.rule import Rule

ALONE = re.compile(r"\W*+(?:(?:option|choice|letter) )?\W*+([a-z])\W*", re.IGNORECASE)
SEVERAL = re.compile(r"\W*[A-Z]\)?(?:(?: ?[,&+] ?|,? and | )\(?[A-Z]\)?)+\W*")
OPENING = re.compile(r"[\s\"'#>-]*(?:[Oo]ption )?[(\[]?([A-Za-z])(?:[)\]:]|\.(?!\w)|,| -|$)", re.M)
LETTER = re.compile(r"(?<![A-Za-z0-9'°.-])([A-Z])(?![A-Za-z0-9']|[.-]\w)|\(([a-z])\)")
PICKED = re.compile(
    r"\b(?:choose|pick|select|go with|so|therefore|thus|hence|leaves|must be),? "
    r"(?:it is |it's )?(?:option |choice )?\(?$",
    re.IGNORECASE,
)
APPROVED = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
# After these, "A" is a letter and no article.
AFTER_LETTER = re.compile(r" (?:is|was|and|or|nor|because|since|as|seems|looks|fits|matches)\b")


class Choice(Rule):
    name = "choice"
    wanted = "option"

    def gold(self, answer: str) -> str | None:
        if not self.asked.options:  # they may be drawn in the picture
            return answer if re.fullmatch("[A-Z]", answer) else None
        opening = OPENING.match(answer)
        return self._whole(answer) or (self._option(opening[1]) if opening else None)

    def extract(self, text: str) -> str | None:
        for passage in passages(text):
            if letter := self._whole(passage) or self._whole(passage.partition("\n")[0], True):
                return letter
            if found := self._by_letter(passage) or self._by_text(passage):
                return found.pop() if len(found) == 1 else None
        return None

    def _option(self, letter: str) -> str | None:
        known = self.asked.options or string.ascii_uppercase
        return letter.upper() if letter.upper() in known else None

    def _whole(self, text: str, letters_only: bool = False) -> str | None:
        """If `text` is nothing but letters, or nothing but an option's words."""
        if (alone := ALONE.fullmatch(text)) and (letter := self._option(alone[1])):
            return letter
        if not letters_only:
            for same in (str.strip, words):  # "<" and ">" have no words
                fits = [k for k, option in self.asked.options.items() if same(option) == same(text)]
                if len(fits) == 1 and same(text):
                    return fits[0]
        letters = sorted(set(re.findall("[A-Z]", text))) if SEVERAL.fullmatch(text) else []
        return ", ".join(letters) if letters and all(map(self._option, letters)) else None

    def _by_letter(self, text: str) -> set[str]:
        lines = text.strip().splitlines() or [""]
        if len(lines) > 1 and (last := self._whole(lines[-1], True)):
            return {last}
        mentioned, picked = [], []
        for match in LETTER.finditer(text):
            before = text[max(0, match.start() - 60) : match.start()]
            after = text[match.end() : match.end() + 40]
            letter = self._option(match[1] or match[2])
            if letter and not _is_word(match[0], before, after) and not denied(before, after):
                mentioned.append(letter)
                if PICKED.search(before) or APPROVED.match(after):
                    picked.append(letter)
        if picked:
            return {picked[-1]}
        openings = list(filter(None, map(OPENING.match, lines)))
        if len(openings) == 1 and OPENING.match(lines[0]) and self._option(openings[0][1]):  # noqa: SIM102
            if not re.match(r"\W*(?:or\b|[A-Z],? (?:or|and)\b|[A-Z],)", text[openings[0].end() :]):
                return {openings[0][1].upper()}
        if len(set(mentioned)) > 1:  # "B, because C is too far"
            first = re.match(r"\(?([A-Z])\)? (?:because|since|as)\b", text)
            return {first[1]} if first and first[1] in mentioned else set(mentioned)
        return set() if UNSURE.search(text) and "but" not in words(text) else set(mentioned)

    def _by_text(self, text: str) -> set[str]:
        """The options whose words the reply holds; if several, those that it opens with."""
        for part in (text, *sentences(text)[:1]):
            said, found = f" {' '.join(words(part))} ", set()
            options = {k: " ".join(words(option)) for k, option in self.asked.options.items()}
            for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
                if option and f" {option} " in said:
                    if not denied_by_words(said.partition(f" {option} ")[0].split()):
                        found.add(letter)
                    said = said.replace(f" {option} ", " | ")  # "red" is not in "dark red"
            if len(found) < 2:
                break
        return set() if UNSURE.search(text) else found


def _is_word(letter: str, before: str, after: str) -> bool:
    """Whether it is the article or the pronoun."""
    if letter not in ("A", "I") or not re.match(r" [\w\"']", after):
        return False
    opens = not before.strip() or re.search(r"[.!?:)\n-]\s*$", before)
    return not AFTER_LETTER.match(after) and bool(letter == "I" or opens)
