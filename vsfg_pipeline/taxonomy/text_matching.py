"""Find names in free text, in any word order, number or letter case, and with one typing error."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate

from vsfg_pipeline.taxonomy.spelling import is_typo, split_words
from vsfg_pipeline.taxonomy.vocabulary import KNOWN_WORDS

_MIN_PREFIX_LENGTH = 8  # A name this long also matches the start of a compound word, as in "Bartkauzküken".
_MAX_NAME_LENGTH = 60
_MAX_SPAN_WORDS = 8
_MIN_TYPO_WORD_LENGTH = 3
# Scripts without spaces (Thai, kana, Han) are matched by character.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED}]|\d+|[^\W\d_{_UNSPACED}]+")
_UPPER_CASE_CODE = re.compile(r"(?<![A-Z])[A-Z]{4}(?![A-Z])")
_ADULT_BY_JUVENILE = {"owlet": "owl", "eaglet": "eagle", "gosling": "goose", "duckling": "duck", "cygnet": "swan"}
_INFLECTION = re.compile(r"(?<=\w{3})(?:s{1,3}(?:es?)?|(?<=[xh])es)$")
_IRREGULAR_FORMS = {"geese": "goose", "mice": "mouse", "dormice": "dormouse", "wolves": "wolf"}
_IRREGULAR_FORMS |= {juvenile + suffix: adult for juvenile, adult in _ADULT_BY_JUVENILE.items() for suffix in ("", "s")}


class NameMatcher:
    """Maps names to tags, and returns the tags of the names that a text contains. It favors recall."""

    def __init__(self) -> None:
        self._tags_by_code: dict[str, set[str]] = defaultdict(set)
        self._tags_by_joined_name: dict[str, set[str]] = defaultdict(set)
        self._tags_by_words: dict[frozenset[str], set[str]] = defaultdict(set)
        self._names_by_word: dict[str, set[frozenset[str]]] = defaultdict(set)

    def add_name(self, name: str, tag: str) -> None:
        tokens = _tokenize(name)
        if name.isupper() and len(name) == 4 and name.casefold() in KNOWN_WORDS:  # SNOW is the Snowy Owl; snow is not.
            self.add_code(name, tag)
        elif tokens:
            words = frozenset(map(_stem, tokens))
            self._tags_by_joined_name[_stem("".join(tokens))].add(tag)
            self._tags_by_words[words].add(tag)
            for variant in _list_deletions(max(sorted(words), key=len)):
                self._names_by_word[variant].add(words)

    def add_code(self, code: str, tag: str) -> None:
        """Add a four-letter code that matches in upper case only."""
        self._tags_by_code[code].add(tag)

    def find_tags(self, text: str) -> set[str]:
        tokens = _tokenize(text)
        tags = {tag for code in _UPPER_CASE_CODE.findall(text) for tag in self._tags_by_code.get(code, ())}
        for start in range(len(tokens)):
            spans = list(accumulate(tokens[start : start + _MAX_SPAN_WORDS]))
            prefixes = (
                spans[-1][:length] for length in range(_MIN_PREFIX_LENGTH, min(len(spans[-1]), _MAX_NAME_LENGTH))
            )
            for joined in (*map(_stem, spans), *prefixes):
                tags.update(self._tags_by_joined_name.get(joined, ()))
        words = frozenset(map(_stem, tokens))
        variants = {variant for word in words for variant in _list_deletions(word)}
        for name in {name for variant in variants for name in self._names_by_word.get(variant, ())}:
            if _contains_words(words, name):
                tags |= self._tags_by_words[name]
        return tags


def _contains_words(text_words: frozenset[str], name_words: frozenset[str]) -> bool:
    """Whether all of `name_words` are in `text_words`, with at most one misspelled."""
    missing = name_words - text_words
    if len(missing) != 1:
        return not missing
    (expected,) = missing
    present = sorted(name_words & text_words)
    return len(expected) >= _MIN_TYPO_WORD_LENGTH and any(
        _list_deletions(word) & _list_deletions(expected) and is_typo([*present, word], [*present, expected], True)
        for word in text_words - name_words
    )


def _tokenize(text: str) -> list[str]:
    return _TOKEN.findall(" ".join(split_words(text)))


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    """Return a form that the singular, the plural and the possessive of `word` share."""
    word = _IRREGULAR_FORMS.get(word, word)
    return _INFLECTION.sub("", re.sub(r"(?<=\w{3})ies?$", "y", word))


def _list_deletions(word: str) -> set[str]:
    """Return `word` and each string that is one character shorter. Words one edit apart share an element."""
    return {word, *(word[:index] + word[index + 1 :] for index in range(min(len(word), _MAX_NAME_LENGTH)))}
