"""A request that extends an earlier one is not parsed again, which must never show."""

import json
import random

import pytest

from keepwarm import Engine, hints
from keepwarm.formats.document import History, Slicer
from tests.support.calls import ANTHROPIC, CHAT, KEY, assistant, claude, gpt, text, user

STYLES = [{}, {"indent": 1}, {"separators": (",", ":")}]


@pytest.mark.parametrize("style", STYLES, ids=["spaced", "indented", "compact"])
@pytest.mark.parametrize("url", [ANTHROPIC, CHAT], ids=["anthropic", "chat"])
def test_an_engine_that_remembers_prepares_what_a_new_one_does(url, style):
    rng, engine, turns = random.Random(4), Engine(), [user(text(6000))]
    for step in range(120):
        choice = rng.random()
        if choice < 0.1:  # same length, other bytes
            at = rng.randrange(len(turns))
            turns[at] = turns[at] | {"content": turns[at]["content"].swapcase()}
        elif choice < 0.2:
            turns = turns[: rng.randrange(len(turns)) | 1]
        elif choice < 0.9:
            turns += [assistant(f"Reply {step}"), user(text(rng.choice((5, 500)), f"q{step}"))]
        request = claude(*turns) if url == ANTHROPIC else gpt(*turns, model="gpt-5.6")
        body = json.dumps(request, **style).encode()
        with hints(stable_prefix=text(1500) if step % 3 == 0 else None):
            ours, fresh = engine.prepare(url, KEY, body), Engine().prepare(url, KEY, body)
        assert json.loads(ours.body) == json.loads(fresh.body) != request
        assert ours.finish().estimated_input == fresh.finish().estimated_input


def test_only_the_new_end_is_parsed():
    slicer, turns = Slicer(), [user(text(3000, f"q{n}")) for n in range(10)]
    slicer.slice(json.dumps(claude(*turns)).encode())
    history = slicer.slice(json.dumps(claude(*turns, user("More"))).encode())["messages"]
    assert isinstance(history, History)
    assert history.resumed.count == 7
    assert [json.loads(bytes(item)) for item in history] == [*turns, user("More")]
