import pytest
from msgspec.structs import replace

from keepwarm.providers.rules import TokenRates
from tests.support.layouts import MARKERS, lay


def lengths(layout):
    return [layout.tokens(index) for index in range(len(layout.blocks))]


def test_lengths_add_up_across_sections():
    layout = lay("tool:100 system:200 system:300 user:40 call:50 result:60 image", apart=7)
    assert lengths(layout) == [100, 300, 600, 640, 690, 750, 1750]
    assert (layout.tools, layout.system, layout.messages) == (range(1), range(1, 3), range(3, 7))
    assert (layout.tokens(-1), layout.estimate(-1), layout.total) == (0, 0, 1757)


def test_a_tokenizer_has_its_own_rates_and_overheads():
    rules = replace(MARKERS, tokens=TokenRates(prose=2, tools=8, tool_overhead=30, framing=5))
    assert lengths(lay("tool:100 system:100 user:100", rules)) == [50, 250, 485]
    assert lengths(lay("system:100 user:100", rules)) == [200, 405]


def test_a_prefix_is_named_by_all_that_comes_before_it():
    def same(other):
        ids = lay("tool:50 system:50 user:50").ids
        return [one == two for one, two in zip(ids, other.ids, strict=True)]

    assert same(lay("tool:50 system:50 user.new:50")) == [True, True, False]
    assert same(lay("tool:50 system.new:50 user:50")) == [True, False, False]
    assert same(lay("tool.new:50 system:50 user:50")) == [False, False, False]
    assert same(lay("tool:50 system:50 user:50", cache=2)) == [False, False, False]
    assert same(lay("tool:50 system:50 user:50", tool_choice={"type": "any"}))[::2] == [True, False]


def test_a_prompt_is_named_by_its_last_prefix_or_else_its_cache():
    layout = lay("system:50 user:50 assistant:50")
    assert (layout.prompt, lay("", cache=9).prompt) == (layout.ids[2], 9)


def test_counts_are_shared_out_by_bytes_and_scaled_beyond_the_last():
    layout = lay("user:100 user:100 user:300 user:100", apart=5)
    counted = layout.counted({0: 150, 2: 950}, scale=3)
    assert lengths(counted) == [150, 350, 950, 1250]
    assert (counted.counts, counted.total) == ({0: 150, 2: 950}, 1255)
    assert lengths(layout) == [100, 200, 500, 600]
    assert layout.counted({}, 1, apart=0).total == 600


def test_a_count_gives_way_to_a_smaller_one_of_a_longer_prefix():
    layout = lay("user:100 user:100 user:100")
    assert layout.counted({0: 100, 1: 700, 2: 300}, 1).counts == {0: 100, 2: 300}
    assert layout.counted({1: 300, 2: 300}, 1).counts == {1: 300, 2: 300}


def test_images_weigh_what_the_text_does_not_explain():
    layout = lay("image.a user:100 image.b user:100 image.c user:100")
    assert lengths(layout.counted({0: 500, 5: 11_100}, 2)) == [500, 700, 5700, 5900, 10_900, 11_100]


def test_no_length_lies_outside_the_counts_around_it():
    assert lay("user:900 image user:100").counted({2: 500}, 1).tokens(0) == 500
    assert lay("image user:900 user:100").counted({2: 500}, 1).tokens(0) == 0


@pytest.mark.parametrize(
    ("prompt", "counts", "expected"),
    [
        ("user:499 user:1 user:500", {}, [False, True, True]),
        ("user:600 user:380 user:20", {2: 1000}, [False, False, True]),
        ("user:800 user:99 user:1", {0: 800}, [False, False, True]),
        ("user:9 user:9 user:9", {0: 9, 2: 999}, [False, False, False]),
    ],
)
def test_doubt_counts_in_favour_of_a_prefix_until_it_is_counted(prompt, counts, expected):
    layout = lay(prompt).counted(counts, 1)
    assert [layout.is_cacheable(index) for index in range(-1, 3)] == [False, *expected]


def test_an_image_may_be_of_any_length_until_it_is_counted():
    layout = lay("image user:10", replace(MARKERS, minimum=5000))
    assert layout.is_cacheable(1)
    assert not layout.counted({0: 1000}, 1).is_cacheable(1)


def test_the_last_block_that_takes_a_marker():
    layout = lay("user:9 user:9 user:9 user:9", unmarkable=[1, 2])
    assert [layout.markable_before(stop) for stop in range(5)] == [None, 0, 0, 0, 3]
    assert (layout.markable_before(3, 1), layout.markable_before(4, 3)) == (None, 3)


def test_the_previous_turn_ended_before_the_last_reply():
    assert lay("system:9 user:9 assistant:9 user:9 assistant:9 call:50 user:9").previous_turn == 3
    assert lay("system:9 user:9 user:9").previous_turn is None
    assert lay("system:9 assistant:9 user:9").previous_turn is None
