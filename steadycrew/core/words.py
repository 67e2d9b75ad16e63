"""Matching words in any script, including those that put no spaces between words."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypeVar

T = TypeVar("T")

_HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_HIRAGANA = "\u3041-\u309f"
_KATAKANA = "\u30a1-\u30ff\uff66-\uff9f"
# Korean has spaces, but it joins particles and endings to a word, so it is treated like the others here.
_HANGUL = "\u1100-\u11ff\uac00-\ud7a3"
# Thai, Lao, Tibetan, Burmese and Khmer.
_SOUTHEAST_ASIAN = "\u0e00-\u109f\u1780-\u17ff"
# Only a dictionary could tell where a word ends in these scripts, so their text is compared in overlapping
# pieces, as search engines do. This is the length of a piece in each, which is about that of a short word.
_PIECE_LENGTHS = {_HAN: 2, _HANGUL: 2, _HIRAGANA: 3, _KATAKANA: 3, _SOUTHEAST_ASIAN: 3}
_UNSPACED = re.compile("|".join(f"([{script}]+)" for script in _PIECE_LENGTHS))
_IN_BANNED_WORD = re.compile(rf"[^\W{_HAN}{_HIRAGANA}{_KATAKANA}{_SOUTHEAST_ASIAN}]")
# A lone character of these is a particle or an ending, which nearly every text has.
_PARTICLE = re.compile(f"[{_HIRAGANA}]")
# A run of Han that is longer than most words may hold a word of one character.
_HAN_PHRASE = re.compile(f"[{_HAN}]{{3,}}")
# Pronouns, particles and question words, which say nothing of a text's subject.
_COMMON_HAN = frozenset("我你他她它们們的了是在有不和吗嗎呢吧这這那哪个個一什么麼")
# The same for English.
_COMMON_ENGLISH = frozenset(
    re.findall(
        r"\w+",
        "a about an and are as at be by did do does for from has have how i in is it its me my of on or our s"
        " that the their there this to was we were what when where which who why with you your",
    )
)
# A Korean word of one syllable with its particle, which shares no piece with that word and another particle.
_SHORT_HANGUL = re.compile(rf"(?<![{_HANGUL}])([{_HANGUL}])(?:[은는이가을를에의도로와과만]|에서|으로)\b")
# Hebrew joins "and", "the", "in" and the like to the front of a word.
_HEBREW_PREFIXES = "ובהכלמש"
# Soft hyphens and joiners, which don't show and don't end a word.
_WITHIN_WORD = re.compile("[\u00ad\u200c\u200d\u2060]")
# A word that was broken at the end of a line.
_HYPHENATED = re.compile(r"\b(\w+)[-\u2010\u00ad] *\n *(\w+)")
_WRAPPED = re.compile(rf"(?<=[{''.join(_PIECE_LENGTHS)}]) *\n *(?=[{''.join(_PIECE_LENGTHS)}])")

# The marks that people leave out when they type: accents, and the vowel points of Hebrew and Arabic.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670]")
# These belong to no word. Many an emoji ends in one, and may stand right before a word.
_INVISIBLE_MARK = re.compile("[\u034f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
# Unicode doesn't take these letters for a plain one with an accent, but people who search do.
_PLAIN_LETTERS = str.maketrans({"\u0131": "i", "ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe"})


def search_by_words(items: Iterable[T], query: str, text_of: Callable[[T], str]) -> list[T]:
    """The items whose text has any word of `query`. Those with more come first, and ties keep their order.

    Case and accents make no difference. If no item has a word, single characters of a Chinese phrase count.
    """
    wanted = set(words_of(query))
    within_others = set(filter(_matches_within_words, wanted))
    characters = _han_characters(_folded(query))

    def score(item: T) -> int:
        text = _folded(text_of(item))
        whole = {part for word in _runs(_UNSPACED.sub(" ", text)) for part in (word, *word.split("_"))}
        return sum(word in whole or (word in within_others and word in text) for word in wanted)

    scored = [(score(item), item) for item in items]
    if characters and not any(points for points, _ in scored):
        scored = [(len(characters.intersection(_folded(text_of(item)))), item) for _, item in scored]
    return [item for points, item in sorted(scored, key=lambda pair: -pair[0]) if points]


def words_of(text: str) -> list[str]:
    """The words of `text` without case or accents. Where a script has no spaces, they are pieces of it."""
    words, unspaced = _by_script(text)
    words += [piece for run, length in unspaced for piece in _pieces(run, min(length, len(run)))]
    return [word for word in words if not _PARTICLE.fullmatch(word)] or words


def words_to_index(text: str) -> list[str]:
    """The words under which an index must file `text`, for `words_to_look_up` to find it.

    Where a script has no spaces there are pieces of every length, since a query may be one short word.
    """
    mended = [start + end for start, end in _HYPHENATED.findall(text)]
    words, unspaced = _by_script(_WITHIN_WORD.sub("", " ".join([_WRAPPED.sub("", text), *mended])))
    pieces = [piece for run, length in unspaced for size in range(length) for piece in _pieces(run, size + 1)]
    return [*words, *pieces, *_inner_words(words)]


def words_to_look_up(query: str) -> tuple[list[str], list[str]]:
    """The words of a query that tell its subject, and then parts of them that may be words too."""
    query = _WITHIN_WORD.sub("", query)
    words = words_of(query)
    # In capitals, "IT" and "WHO" are names.
    names = set() if query.isupper() else {word.lower() for word in re.findall(r"\b[A-Z]{2,}\b", query)}
    words = [word for word in words if word not in _COMMON_ENGLISH or word in names] or words
    folded = _folded(query)
    return words, [*_inner_words(words), *sorted(_han_characters(folded)), *_SHORT_HANGUL.findall(folded)]


def find_word(
    word: str, text: str, *, case_sensitive: bool = False, is_banned: bool = False
) -> Iterator[tuple[int, int]]:
    """Where `text` has the word or phrase, other than as part of a longer word. Accents must be the same.

    A banned word ends at a combining mark too, so that adding one doesn't hide it. It doesn't end at `_`, or
    within a run of Hangul, where a short word is often the start of a harmless one.
    """

    def is_in_word(character: str) -> bool:
        if is_banned:
            return bool(_IN_BANNED_WORD.match(character))
        return bool(character) and _is_letter(character) and not _UNSPACED.match(character)

    word = word.strip() or word
    parts = (_pattern_of(part, case_sensitive) for part in word.split())
    pattern = re.compile(r"\s+".join(parts) or re.escape(word), 0 if case_sensitive else re.IGNORECASE)
    position = 0
    while position <= len(text) and (found := pattern.search(text, position)):
        start, end = found.span()
        starts_inside = is_in_word(word[:1]) and is_in_word(text[start - 1 : start])
        ends_inside = is_in_word(word[-1:]) and is_in_word(text[end : end + 1])
        if not starts_inside and not ends_inside:
            yield start, end
        position = start + 1


def _pattern_of(word: str, case_sensitive: bool) -> str:
    """The word as it was written comes first, since NFC takes some Bengali and Hindi letters apart."""
    respelt = "".join(_spellings(letter, case_sensitive) for letter in unicodedata.normalize("NFC", word))
    return f"(?:{re.escape(word)}|{respelt})"


def _spellings(letter: str, case_sensitive: bool) -> str:
    """A pattern for the letter: é may be stored as one character or as two, and the capital of ß is SS."""
    forms = {letter, unicodedata.normalize("NFD", letter)}
    if not case_sensitive and len(letter.upper()) > 1:
        forms.add(letter.upper())
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"


def _matches_within_words(word: str) -> bool:
    """A word also matches inside a longer one, unless it is so short that it would be in too many."""
    return bool(_UNSPACED.match(word)) or len(word) >= (4 if word.isascii() else 3)


def _by_script(text: str) -> tuple[list[str], list[tuple[str, int]]]:
    """The whole words, and each run of a script that has no spaces with the length of its pieces."""
    spaced = " ".join(_runs(_folded(text)))
    lengths = list(_PIECE_LENGTHS.values())
    unspaced = [(found[0], lengths[(found.lastindex or 1) - 1]) for found in _UNSPACED.finditer(spaced)]
    return _UNSPACED.sub(" ", spaced).split(), unspaced


def _pieces(run: str, length: int) -> list[str]:
    return [run[start : start + length] for start in range(len(run) - length + 1)]


def _han_characters(folded: str) -> set[str]:
    return set("".join(_HAN_PHRASE.findall(folded))) - _COMMON_HAN


def _inner_words(words: list[str]) -> list[str]:
    """The parts of a name like max_rows, and a Hebrew word without what may be its prefixes."""
    inner = [part for word in words if "_" in word for part in word.split("_") if part]
    for word in words:
        while word[0] in _HEBREW_PREFIXES and 3 < len(word) < 20:
            inner.append(word := word[1:])
    return inner


def _folded(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed)).translate(_PLAIN_LETTERS)


def _runs(text: str) -> list[str]:
    """What lies between the spaces and the punctuation."""
    if text.isascii():
        return re.findall(r"\w+", text)
    if len(parts := text.split()) > 1:  # Most of them may be ASCII, which is much quicker.
        return [run for part in parts for run in _runs(part)]
    runs = groupby(text, key=lambda character: character == "_" or _is_letter(character))
    return ["".join(run) for is_word, run in runs if is_word]


def _is_letter(character: str) -> bool:
    """Python's own test leaves out marks, and so would split a Hindi or Thai word at most of its vowels."""
    is_mark = unicodedata.category(character) in ("Mn", "Mc")
    return character.isalnum() or (is_mark and not _INVISIBLE_MARK.match(character))
