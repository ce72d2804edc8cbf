"""Normalize names, select their display spelling, and detect misspellings."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import combinations

from vsfg_pipeline.taxonomy.vocabulary import KNOWN_WORDS

_CLASS_NUMBER = re.compile(r"^(?:\d+ ?[._]|\d+ - |0\d+[- ]) ?(?=[^\W\d_])")
_MIN_TYPO_LENGTH = 5  # In shorter names, one edit often gives another name: cow and crow.
_MIN_SUBSTITUTION_LENGTH = 8  # The same holds for a substitution: shirt and skirt, marten and martin.
_RARITY_RATIO = 5  # A substitution is a typo only in a name this many times rarer, or used at most twice.


def clean_name(text: str) -> str:
    """Remove class numbers, underscores and extra whitespace: `030.Fish_Crow ` becomes `Fish Crow`."""
    text = unicodedata.normalize("NFKC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = "".join(letter for letter in text if letter.isprintable() or letter.isspace())
    return " ".join(_CLASS_NUMBER.sub("", text.strip()).replace("_", " ").split())


@lru_cache(maxsize=2**17)  # Every review action normalizes the entire checklist.
def normalize_name(text: str) -> str:
    """Return a key that ignores case, punctuation, Latin accents, possessives, and grey versus gray."""
    return "".join(_split_stemmed_words(text))


def select_best_spelling(spellings: Iterable[str]) -> str:
    """Return the spelling with the most capitalization and punctuation detail, independently of input order."""

    def score_spelling(name: str) -> tuple[bool, bool, int, int, str]:
        return (
            not name.isupper(),
            not name.islower(),
            sum(map(str.isupper, name)),
            _count_special_characters(name),
            name,
        )

    best = max(map(clean_name, spellings), key=score_spelling)
    return string.capwords(best) if " " in best and (best.islower() or best.isupper()) else best


def find_misspellings(name_counts: Mapping[str, int], trusted_names: Collection[str]) -> dict[str, str]:
    """Map each name that is one typo from a more likely name to that name. `trusted_names` are never misspellings."""
    names_by_deletion = defaultdict(set)
    for name in [*name_counts, *trusted_names]:
        key = normalize_name(name)
        for shortened in (key, *(key[:index] + key[index + 1 :] for index in range(len(key)))):
            if name in name_counts or shortened in names_by_deletion:
                names_by_deletion[shortened].add(name)
    words = {
        name: _split_stemmed_words(name) for names in names_by_deletion.values() if len(names) > 1 for name in names
    }

    def score_likelihood(name: str) -> tuple[bool, int, int, int, str]:
        known_word_count = sum(word in KNOWN_WORDS for word in words[name])
        return name in trusted_names, known_word_count, name_counts.get(name, 0), len("".join(words[name])), name

    corrections: dict[str, str] = {}
    for pair in {pair for names in names_by_deletion.values() for pair in combinations(sorted(names), 2)}:
        suspect, likely = sorted(pair, key=score_likelihood)
        suspect_count = name_counts.get(suspect, 0)
        allow_substitution = score_likelihood(likely)[:2] > score_likelihood(suspect)[:2] or suspect_count <= max(
            2, name_counts.get(likely, 0) / _RARITY_RATIO
        )
        if suspect not in trusted_names and is_typo(words[suspect], words[likely], allow_substitution):
            corrections[suspect] = max(likely, corrections.get(suspect, likely), key=score_likelihood)
    return corrections


def is_typo(suspect: list[str], likely: list[str], allow_substitution: bool) -> bool:
    """Return whether the word lists `suspect` and `likely` differ by one deleted, inserted, swapped or changed letter.

    A difference in a class number or letter is not a typo. A changed letter counts only with `allow_substitution`.
    """
    differing = set(suspect) ^ set(likely)
    if differing <= KNOWN_WORDS or max(map(len, differing)) < 3 or len({word[0] for word in differing}) > 1:
        return False
    short, long = sorted(("".join(suspect), "".join(likely)), key=len)
    index = next((index for index, letter in enumerate(short) if letter != long[index]), len(short))
    if len(long) < _MIN_TYPO_LENGTH or not (long[index : index + 1] + short[index : index + 1]).islower():
        return False
    if long[index].isdigit() or (len(short) == len(long) and short[index].isdigit()):
        return False
    if len(short) < len(long):
        return True
    if short[index + 1 :] == long[index + 1 :]:
        return allow_substitution and len(long) >= _MIN_SUBSTITUTION_LENGTH
    return short[index : index + 2] == long[index : index + 2][::-1] and short[index + 2 :] == long[index + 2 :]


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text` without Latin accents or apostrophes; [""] if it has none."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", clean_name(text)).casefold().replace("'", "")
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", text))
    return [word.replace("grey", "gray") for word in re.split(r"[-\u2010-\u2015\s.,;:()\"*]+", text) if word] or [""]


def _split_stemmed_words(text: str) -> list[str]:
    *leading_words, last_word = split_words(text)
    return [word.rstrip("s") if len(word) > 3 else word for word in leading_words] + [last_word]


def _count_special_characters(name: str) -> int:
    return sum(not (letter.isascii() and letter.isalnum()) and letter != " " for letter in name)
