"""Which tools or memory entries bear on a message.

SQLite's FTS5 does the indexing, the English stemming and the BM25 scores, so retrieval adds no
dependency. This file only cuts text into the words that it indexes.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite3 import Connection

Ranker = Callable[[str, Sequence[str]], Sequence[float]]
"""Takes a query and texts. Returns a score for each text: higher is better, 0 is irrelevant."""

# A pasted document would otherwise cost time in proportion to its words times the texts.
_MOST_QUERY_TERMS = 1024

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_THAI_LAO, _KANA, _HANGUL = "\u0e00-\u0eff", "\u3040-\u30ff", "\uac00-\ud7af"
# Scripts with no spaces between words, or whose words carry their particles.
_UNSPACED = re.compile(f"([{_HAN}{_THAI_LAO}{_KANA}{_HANGUL}]+)")
_IDEOGRAPH = re.compile(f"[{_HAN}]")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

# Among a few texts even "the" is rare, and would make an unrelated one look relevant.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\S+",
        """
        a about also am an and any are as at be been but by can could d did do does for from had
        has have he her him his how i if in into is it its just ll m me my no not of on or our
        please re s she should so some t than that the their them then there these they this those
        to us ve was we were what when where which who why will with would you your
        的 了 是 在 我 你 他 她 它 们 們 和 吗 嗎 呢 吧 这 這 那 有 个 個 一 不 也 就 都 请 請
        什 么 麼 什么 什麼 我的 你的 我们 我們 私 です ます すか した して ませ せん
        """,
    )
)


def bm25(query: str, texts: Sequence[str]) -> list[float]:
    """Scores by shared words, the rarer the better. It knows no synonyms and no translations."""
    scores = [0.0] * len(texts)
    terms = list(dict.fromkeys(_terms(query)))
    if len(terms) > _MOST_QUERY_TERMS:  # the question comes before or after what was pasted
        terms = terms[: _MOST_QUERY_TERMS // 2] + terms[-_MOST_QUERY_TERMS // 2 :]
    if terms and texts:
        # Terms hold no punctuation, and quotes keep a word such as NEAR from being an operator.
        any_term = " OR ".join(f'"{term}"' for term in terms)
        found = "SELECT rowid, -bm25(texts) FROM texts WHERE texts MATCH ?"
        for position, score in _index(tuple(texts)).execute(found, (any_term,)):
            scores[position] = score
    return scores


@lru_cache(maxsize=16)
def _index(texts: tuple[str, ...]) -> "Connection":
    import sqlite3

    class Index(sqlite3.Connection):
        def __del__(self) -> None:
            self.close()

    # Threads may share a finished index, but not its prepared statements.
    index = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0, factory=Index)
    index.execute(
        "CREATE VIRTUAL TABLE texts USING fts5(words, content='',"
        " tokenize=\"porter unicode61 remove_diacritics 2 categories 'L* N* M*'\")"
    )
    with index:
        rows = enumerate(map(_words, texts))
        index.executemany("INSERT INTO texts(rowid, words) VALUES (?, ?)", rows)
    return index


@lru_cache(maxsize=16384)  # one new entry makes a new index, but the others are not cut again
def _words(text: str) -> str:
    return " ".join(_terms(text))


def _terms(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text)
    # Not `\w`, which would cut Hindi and Thai words at their vowel signs.
    gaps = {ord(char): " " for char in set(text) if unicodedata.category(char)[0] not in "LNM"}
    terms: list[str] = []
    for word in _UNSPACED.sub(r" \1 ", text.translate(gaps)).split():
        if _UNSPACED.match(word):
            # Overlapping pairs find words without a dictionary; one ideograph can be a word too.
            terms += [word[at : at + 2] for at in range(len(word) - 1)]
            terms += _IDEOGRAPH.findall(word)
        else:
            parts = _HUMP.split(word)
            terms += [word, *parts] if len(parts) > 1 else parts  # "GitHub" is also "github"
    return [term for term in map(str.casefold, terms) if term not in _FUNCTION_WORDS]
