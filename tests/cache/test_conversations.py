from itertools import count

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from keepwarm.cache import conversations as module
from keepwarm.cache.conversations import (
    Conversation,
    Conversations,
    Followed,
    SavedConversations,
    Thread,
    closest,
    ends_of,
)
from keepwarm.cache.fingerprints import BlockPrint, Sent
from tests.support.layouts import DIALECT, KEYED, lay

OWNER, CLOCK = 77, count(1)


def chat(texts, head="system:9"):
    """A message for each word, from the user first. The tokens may follow a colon."""
    roles = ["user", "assistant"] * 20
    words = (f"{role}.{text}" for role, text in zip(roles, texts.split(), strict=False))
    return lay(" ".join([head, *(word if ":" in word else f"{word}:9" for word in words)]))


def worker(saved=None):
    return Conversations(KEYED, saved or SavedConversations())


def restarted(known):
    return worker(msgpack.decode(msgpack.encode(known.save()), type=SavedConversations))


def send(known, layout, *others):
    """Returns its conversation's id. The `others` are workers that only hear of it."""
    found, tail, _ = known.find(layout, DIALECT, OWNER)
    sent, at = Sent.of(layout, DIALECT, 1, OWNER), next(CLOCK)
    last = sent.fingerprint = replace(sent.fingerprint, record=str(at), at=at)
    known.hold(found.id, sent, 100)
    for each in known, *others:
        turn, clues = replace(found, last=last), ends_of(layout, OWNER, layout.last)
        each.learn(Followed(at, turn, [last.tail ^ OWNER], tail, clues))
    return found.id


def found(known, layout, owner=OWNER):
    conversation, _, is_edited = known.find(layout, DIALECT, owner)
    return conversation.id, is_edited


def test_a_conversation_survives_a_new_system_prompt_and_a_restart():
    known = worker()
    name = send(known, chat("a", head=""))
    assert found(known, chat("a b c", head="")) == (name, False)
    assert found(restarted(known), chat("a b c", head="system.new:9")) == (name, False)
    assert found(known, chat("a b c"), owner=1)[0] != name
    assert found(known, chat("x b c"))[0] != name
    assert known.find(chat("a"), DIALECT, OWNER)[1:] == (None, False)
    assert known.find(chat("x b c"), DIALECT, OWNER)[1:] == (None, False)


def test_chats_that_begin_alike_each_take_one_next_turn():
    known = worker()
    names = [send(known, chat("hello")) for _ in range(3)]
    assert len(set(names)) == 3
    assert [send(known, chat(f"hello {reply} more")) for reply in "abcd"] == [*names, names[-1]]


def test_of_such_chats_the_one_with_the_same_system_prompt_is_preferred():
    known = worker()
    send(known, chat("hello", head="tool:20 system.one:9"))
    name = send(known, chat("hello", head="tool:20 system.two:9"))
    assert found(known, chat("hello a b", head="tool:20 system.two:9")) == (name, False)


@pytest.mark.parametrize(
    ("texts", "is_same"),
    [
        ("c d e f g h i", True),  # the oldest turn is dropped
        ("a b stub d e f g h i", True),
        ("a b c d e f g:12 h i", True),  # the last message is edited
        ("c d e f g h i j k l m", True),  # and two turns went unseen
        ("s t u v w x g h i", False),  # only the last message is the same
    ],
)
def test_an_edited_history_is_the_same_conversation(texts, is_same):
    known = worker()
    name = send(known, chat("a b c d e f g"))
    other, is_edited = found(known, chat(texts))
    assert (other == name, is_edited) == (is_same, is_same)


def test_another_worker_follows_an_edit_by_the_sketch_alone():
    known, other = worker(), worker()
    name = send(known, chat("a b c d e"), other)
    assert found(restarted(other), chat("c d e f g")) == (name, True)


def test_a_block_that_many_conversations_end_with_is_no_evidence():
    known, verdicts = worker(), []
    for number in range(8):
        send(known, lay(f"user.q{number}:9 user.closing:9"))
        verdicts.append(found(known, lay("user.new:9 user.closing:9 assistant:9 user:9"))[1])
    assert verdicts == [True] * 7 + [False]


def test_a_block_that_the_request_repeats_is_no_evidence():
    known = worker()
    send(known, chat("go"))
    assert found(known, chat("x y go z next"))[1]
    assert not found(known, chat("x y go z go"))[1]


def closest_of(earlier, layout, **options):
    sents = [Sent.of(each, DIALECT, 1) for each in earlier]
    best = closest(sents, layout, DIALECT, **options)
    return None if best is None else sents.index(best)


def test_the_closest_request_has_most_of_what_was_answered():
    layout = chat("a b c d e f g")
    assert closest_of([chat("x d e"), chat("c d e"), chat("c d e")], layout) == 1
    assert closest_of([chat("x y e")], layout) is None
    assert closest_of([chat("x y e")], layout, least_share=0.3) == 0
    assert closest_of([chat("x")], layout, least_share=0, any_end=True) is None
    assert closest_of([chat("a b x")], layout) is None
    assert closest_of([chat("a b x")], layout, any_end=True) == 0
    assert closest_of([chat("a b x"), chat("x d e")], layout, any_end=True) == 1
    assert closest_of([chat("a")], chat("a")) is None
    assert closest_of([chat("s t u v w x a")], chat("a b c")) == 0


@pytest.mark.parametrize(
    ("old", "new", "is_edited"),
    [
        ("user.a:9", "user.a:12", True),
        ("user.a:9", "user.b:9", False),
        ("user.a:9", "user.b:9 user.c:9", False),
        ("user.a:9 user.note:9", "user.a:9", True),
        ("user.a:9 user.note:9", "user.b:9", False),
        ("user.a:9 user.b:9", "user.a:9 user.c:9", False),
        ("user.a:9 assistant:9 user.b:9", "user.a:9 assistant:9 user.c:9", True),
        ("user.a:9 assistant:9 user.b:9", "user.a:9 assistant.other:9 user.c:9", False),
        ("user.a:9 assistant:9 user.b:9", "user.b:12", False),
    ],
)
def test_the_message_that_was_answered_may_be_another_version_of_the_last(old, new, is_edited):
    layout = lay(f"system:9 {new} assistant.reply:9 user.next:9")
    assert (closest_of([lay(f"system:9 {old}")], layout) == 0) == is_edited


def test_ends_are_named_back_to_the_start_of_the_prompt():
    layout = chat("a b c")
    names = [block.digest ^ 5 for block in layout.blocks]
    assert ends_of(layout, 5, 3) == [names[3], names[2], names[1]]
    assert ends_of(layout, 5, 1, 6) == [names[1], names[0], 5]


def test_late_news_does_not_undo_a_later_turn():
    known, thread = worker(), Thread((), False, False)
    last = replace(Sent.of(chat("a"), DIALECT, 1).fingerprint, at=10)
    known.learn(Followed(1, Conversation("0", key="old"), tails=[5]))
    known.learn(Followed(10, Conversation("c", key="old", draw=0.5), tails=[5]))
    known.learn(Followed(10, Conversation("c", 0, "key", (1,), thread, 0.0, last)))
    known.learn(Followed(10, Conversation("c", stored=(2,))))
    known.learn(Followed(9, Conversation("c", key="late", stored=(3,))))
    assert known.holding(5) == Conversation("c", 0, "key", (2,), thread, 0.0, last)
    assert known.holding(6) is None


def test_the_sections_of_a_followed_request_are_saved():
    known, last = worker(), Sent.of(chat("a"), DIALECT, 1).fingerprint
    sections = {last.sections[1]: (BlockPrint(1),)}
    known.learn(Followed(0, Conversation("c", last=last), sections=sections))
    assert restarted(known).prints.sections == sections


def test_a_request_that_another_worker_served_has_a_stand_in():
    here, there, first, second = worker(), worker(), chat("a"), chat("a b c")
    send(here, first, there)
    assert here.latest([1, *ends_of(first, OWNER, 1)]).blocks == first.blocks
    send(there, second, here)
    last = here.last_of(here.holding(second.blocks[-1].chain ^ OWNER))
    assert (last.fingerprint.messages, last.blocks, last.stand_in.blocks) == (3, [], first.blocks)
    assert here.latest([1]) is None


def test_the_latest_request_under_a_name_borrows_the_blocks_of_an_earlier_one():
    here, there, first = worker(), worker(), chat("a")
    system = ends_of(first, OWNER, 0, 1)
    send(here, first)
    send(there, chat("b"), here)
    send(there, chat("c:20"), here)
    latest = here.latest(system)
    assert (latest.fingerprint.history, latest.stand_in.blocks) == (80, first.blocks)
    assert there.latest(system).stand_in is None


def test_a_quiet_conversation_loses_its_text_then_its_blocks_then_its_fingerprint(monkeypatch):
    for name, most in ("_MAX_BYTES", 100), ("_MAX_BLOCKS", 4), ("_MAX_FINGERPRINTS", 3):
        monkeypatch.setattr(module, name, most)
    known, first, held = worker(), chat("a"), []
    for text in "abcd":
        send(known, chat(text))
        last = known.latest(ends_of(first, OWNER, 1, 1))
        held.append(last and (last.request is not None, bool(last.blocks)))
    assert held == [(True, True), (False, True), (False, False), None]
    send(known := restarted(known), chat("e"))
    assert known.latest(ends_of(chat("b"), OWNER, 1, 1)) is None


def test_a_hot_prefix_is_spread_over_keys_and_a_conversation_moves_late(monkeypatch):
    known, new, old, keys = worker(), Conversation("a"), Conversation("b", key="p-0"), []
    for _ in range(30):
        keys.append((known.key_for("p", new, 59), known.key_for("p", old, 59)))
        known.learn(Followed(0, Conversation("c", key="p-0"), clues=[1]))
        known.learn(Followed(0, Conversation("c", key="p-0")))  # its reply is no second call
    assert keys == [("p-0", "p-0")] * 15 + [("p-1", "p-0")] * 15
    assert [known.key_for("p", old, now) for now in (59, 60)] == ["p-1", "p-0"]
    assert known.key_for("q", old, 60) == "q-0"
    monkeypatch.setattr(module, "_MAX_KEYS", 1)
    assert known.key_for("p", new, 59) == "p-0"


def test_a_thread_that_runs_code_takes_no_marker_on_a_tool_result():
    blocks = lay("user:9 result:9").blocks
    assert [Thread((), False, True).accepts(block) for block in blocks] == [True, False]
    assert Thread((), False, False).accepts(blocks[1])
