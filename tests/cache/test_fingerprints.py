import pytest
from msgspec.structs import replace

from keepwarm.cache.fingerprints import (
    BlockPrint,
    BlockPrints,
    Sent,
    are_alike,
    shared_ends,
    shared_share,
    unordered,
)
from keepwarm.formats.blocks import Section
from tests.support.layouts import DIALECT, KEYED, lay

CHAT = "tool:20 system:10 system.more:5 user:2 assistant:3"


def sent(prompt, **fields):
    return Sent.of(lay(prompt, **fields), DIALECT, 1)


def test_a_fingerprint_counts_bytes_and_sketches_both_ends_of_the_messages():
    layout = lay("tool:20 system:10 " + " ".join(f"user.q{n}:2" for n in range(10)))
    found = Sent.of(layout, DIALECT, 1, owner=5).fingerprint
    assert (found.messages, found.size, found.history) == (10, 200, 80)
    assert found.sketch == [layout.blocks[at].digest ^ 5 for at in (2, 3, 4, 5, 8, 9, 10, 11)]
    part = Sent.of(layout, DIALECT, 1, is_whole=False).fingerprint
    assert (part.tail, part.sketch, part.messages) == (0, [], 10)


def test_a_request_with_one_block_or_no_messages():
    one, none = sent("user:2").fingerprint, sent("system:5").fingerprint
    assert (one.size, one.history, one.sections) == (8, 8, (0, 0))
    assert (none.size, none.history, none.tail) == (20, 0, 0)
    assert not none.is_extended_by(lay("system:5 user:2"))


def test_each_section_is_named_by_its_own_blocks_alone():
    tools, system = sent(CHAT).fingerprint.sections
    assert sent("tool:20 user.other:9").fingerprint.sections == (tools, 0)
    assert sent("system:10 system.more:5").fingerprint.sections == (0, system)
    assert sent("system:10 system.less:5").fingerprint.sections[1] not in (0, system)


def test_a_request_opens_as_another_if_only_their_messages_differ():
    found = sent(CHAT).fingerprint
    assert found.opens_as(sent(CHAT + " user:9").fingerprint)
    assert not found.opens_as(sent(CHAT, tool_choice={"type": "any"}).fingerprint)
    for change in {"model": 2}, {"dialect": ""}, {"repaired": (1, 2)}, {"sections": (1, 2)}:
        assert not found.opens_as(replace(found, **change))


def test_a_request_is_extended_by_one_that_begins_with_its_messages():
    found = sent(CHAT).fingerprint
    assert found.is_extended_by(lay("user:2 assistant:3"))
    assert found.is_extended_by(lay("system.new:9 user:2 assistant:3 user:9"))
    assert not found.is_extended_by(lay("user:2"))
    assert not found.is_extended_by(lay("user.other:2 assistant:3"))
    assert sent("user:2").fingerprint.is_extended_by(lay(CHAT))


def test_text_is_at_hand_only_with_the_request():
    whole = sent(CHAT)
    assert whole.section(Section.SYSTEM) == whole.blocks[1:3]
    assert (whole.content(3), replace(whole, request=None).content(3)) == ("user use", None)


def test_only_new_sections_are_studied():
    prints, request = BlockPrints(KEYED, {}), sent(CHAT)
    (tools, system), found = request.fingerprint.sections, prints.study(request)
    assert [each.digest for each in found[tools]] == [request.blocks[0].digest]
    assert [(each.length, each.unordered) for each in found[system]] == [(40, 0), (20, 0)]
    assert prints.texts.get(request.blocks[2].digest) == "more " * 4
    assert prints.study(replace(request, request=None)) == found
    assert list(BlockPrints(KEYED, {tools: found[tools]}).study(request)) == [system]
    assert list(prints.study(sent("tool:20 user:2"))) == [tools]


def test_a_long_section_is_studied_in_part_and_a_huge_one_not_at_all():
    prints = BlockPrints(KEYED, {})
    [blocks] = prints.study(sent("system:1 " * 256)).values()
    assert [each.length for each in blocks] == [4] * 8 + [0] * 248
    assert prints.study(sent("system:1 " * 257)) == {}
    [[unseen]] = prints.study(replace(sent("system.new:9"), request=None)).values()
    assert (unseen.length, unseen.pieces) == (0, b"")


def test_a_tool_with_its_keys_in_another_order_is_recognised():
    def of(**schema):
        request = sent("", tools=[{"name": "a", "input_schema": schema}])
        return BlockPrints(KEYED, {}).of_tool(request, 0)

    assert of(a=1, b=2).digest != of(b=2, a=1).digest
    assert of(a=1, b=2).unordered == of(b=2, a=1).unordered != of(a=2, b=1).unordered


def test_unordered_ignores_order_and_nothing_else():
    assert unordered({"a": [1, 2], "b": {}}) == unordered({"b": {}, "a": [2, 1]})
    others = [{"a": 1}, {"a": [1]}, {"a": [2]}, {"a": {}}, {"a": []}, {}, [], {"b": {"a": 1}}]
    assert len({tuple(unordered(each)) for each in others}) == len(others)


TEXT = "".join(f"{number:04}" for number in range(64))  # four pieces of 64 characters


@pytest.mark.parametrize(
    ("new", "share"),
    [
        (TEXT, 1),
        ("x" + TEXT[1:], 0.75),
        (TEXT[:-1] + "x", 0.75),
        (TEXT + "x" * 256, 0.5),
        ("x" * 64 + TEXT, 0.8),
        (TEXT[:100] + "x" * 64 + TEXT[100:], 0.6),
        (TEXT[96:], 0.8),
        ("x" * 256, 0),
        ("", 0),
    ],
    ids=range(9),
)
def test_hashes_tell_how_much_of_a_text_is_still_there(new, share):
    prints = BlockPrints(KEYED, {})
    [[old]] = prints.study(sent("", system=TEXT)).values()
    assert prints.share(old, new) == pytest.approx(share)
    assert prints.share(BlockPrint(1), new) == 0


def test_a_long_text_has_no_more_than_32_pieces():
    [[old]] = BlockPrints(KEYED, {}).study(sent("system:1001")).values()
    assert len(old.pieces) == 32 * 4


@pytest.mark.parametrize(
    ("one", "other", "ends"),
    [
        ("abcXde", "abcYYde", (3, 2)),
        ("aaa", "aaaa", (3, 0)),
        ("", "a", (0, 0)),
        ("xa", "ya", (0, 1)),
        ("abcdefgh", "aXcdefgh", (1, 6)),
    ],
)
def test_common_ends_never_overlap(one, other, ends):
    assert shared_ends(one, other) == ends


def test_shared_lines_count_only_if_they_are_nearly_all_of_a_text():
    assert shared_share("aaaa\nbbbb\ncccc\nd", "cccc\nbbbb\naaaa\ne") == 15 / 16
    assert shared_share("aaaa\nbbbb\nd", "bbbb\naaaa\neeee") == 0
    assert shared_share("a\nb", "b\na") == 1
    assert (shared_share("", ""), shared_share("ab", "a")) == (0, 1)


def test_texts_are_alike_if_they_share_half_of_the_longer():
    assert are_alike("ab", "abcd")
    assert not are_alike("ab", "abcde")
    assert not are_alike("abcde", "ab")
