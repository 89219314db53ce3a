"""Lessons of format 1 that the releases' own files happen not to hold."""

import pytest
from msgspec import msgpack

from keepwarm import Engine, KeepwarmError
from keepwarm.engine.edits import Cut


def old(**fields):
    return b"\x01" + msgpack.encode(fields)


def test_a_lesson_gives_each_feature_its_part():
    engine = Engine()
    memory = engine.memory
    recipe = [1, [], [], None, None, {}, None, False, [2, 40]]
    rejection = [5.0, 7, "chat", 8, "long lifetime", False]
    engine.learn(
        [
            old(at=5.0, conversation="chat", recipe=[3, recipe], standing=[0.25]),
            old(at=5.0, conversation="", rejections=[rejection], drift=[9]),
            old(at=5.0, conversation="", short_billed=7, shortened=[[11, 300]]),
        ]
    )
    assert memory.past_edits.tries[3] == (Cut({2: [40]}),)
    assert memory.conversations.save().by_id["chat"].draw == 0.25
    assert memory.trust.paused(7, "chat", 0, 6.0) == {"long lifetime"}
    assert 9 in memory.drift.found
    assert memory.planner.lifetimes(7).short_until > 6


@pytest.mark.parametrize(
    "data",
    [
        b"\x01",
        b"\x01\x90",
        old(),
        old(at="soon", conversation="chat", tail=1),
        old(at=5.0, conversation="chat", fresh=["a"], experience=[1, 2, 3, 4, 5]),
    ],
)
def test_damage_is_skipped_in_a_lesson_and_refused_in_a_snapshot(data):
    engine = Engine()
    before = engine.snapshot()
    engine.learn([data])
    with pytest.raises(KeepwarmError, match="damaged"):
        engine.restore(data)
    assert engine.snapshot() == before
