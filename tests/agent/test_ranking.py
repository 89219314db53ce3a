import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwarm.agent.ranking import bm25

TEXTS = [
    "cancel_reservation",
    "getHTTPStatus",
    "The customer prefers window seats.",
    "用户对花生过敏",
    "我的猫叫小白",
    "会議は東京のオフィスです",
    "部署用Kubernetes集群",
    "Her code is on GitHub.",
    "Meets at the café",
    "서울에서 살아요",
    "मुझे किताब पसंद है",
]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("I am cancelling my reservations", 0),
        ("what is the http status?", 1),
        ("Which seat is preferred?", 2),
        ("这道菜有花生吗", 3),
        ("猫在哪里", 4),
        ("オフィスはどこですか", 5),
        ("kubernetes", 6),
        ("重启集群", 6),
        ("github", 7),
        ("\uff27\uff49\uff54\uff28\uff55\uff42", 7),
        ("CAFE", 8),
        ("cafe\u0301", 8),
        ("서울 날씨", 9),
        ("किताब", 10),
    ],
)
def test_only_the_related_text_scores(query, wanted):
    assert [at for at, score in enumerate(bm25(query, TEXTS)) if score > 0] == [wanted]


@pytest.mark.parametrize("query", ["", "?!", "What is the weather?", "我的天气", "कुत्ता", '" OR *'])
def test_nothing_is_related(query):
    assert not any(bm25(query, TEXTS))


def test_a_rare_word_counts_for_more():
    texts = ["red apple", "red car", "red door", "green pear", "blue sky"]
    scores = bm25("red pear", texts)
    assert scores[3] > scores[0] > scores[4] == 0


def test_a_single_text_can_be_relevant():
    assert bm25("units", ["metric units"])[0] > 0


def test_a_changed_list_is_indexed_again():
    texts = ["apples"]
    assert bm25("pear", texts) == [0]
    texts[0] = "pears"
    assert bm25("pear", texts)[0] > 0


def test_the_words_around_a_long_paste_count():
    paste = " ".join(f"w{number}" for number in range(20_000))
    assert all(bm25(f"apple {paste} pear", ["apple", "pear"]))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.characters()), st.lists(st.text(st.characters()), max_size=4))
def test_any_text_gets_a_score(query, texts):
    scores = bm25(query, texts)
    assert len(scores) == len(texts)
    assert all(score >= 0 for score in scores)


def test_threads_share_an_index():
    queries = ["seat", "花生", "github status"] * 50
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda query: bm25(query, TEXTS), queries))
    assert scores == [bm25(query, TEXTS) for query in queries]


def test_another_process_agrees_and_loads_the_database_only_to_rank():
    query = "cancel the window seat 花生"
    code = (
        "import sys; from keepwarm.agent.ranking import bm25; assert 'sqlite3' not in sys.modules;"
        f"print(bm25({query!a}, {TEXTS!a}))"
    )
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=60)
    assert printed.strip() == str(bm25(query, TEXTS))
