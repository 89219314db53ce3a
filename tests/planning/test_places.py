from keepwarm.cache.tree import Node, Tree
from keepwarm.planning.places import Caller, PrefixKind, contexts_of, survey, usual_contexts
from tests.support.layouts import KEYED, lay, marking

CALLER = Caller(1, 2, 3)
CHAT = "system:1000 user:9 assistant:9 user:9"
LONG_CHAT = "tool:1000 tool.b:50" + " system:9" * 4 + " user:9" * 34  # the last block is 39


def surveyed(layout, branch=None, hinted=()):
    tree = Tree({layout.ids[at]: node for at, node in (branch or {}).items()})
    return survey(layout, tree, CALLER, 4000, 3600, hinted)


def seen(visits=1, at=400, **fields):
    return Node(0, at, visits, **fields)


def new(position, after, in_head=False, extends=False):
    return contexts_of(CALLER, PrefixKind(False, in_head, extends), (position, after))


def known(often, inside=-1, in_head=False, was_end=False):
    return contexts_of(CALLER, PrefixKind(True, in_head, was_end), (often, inside))


def test_an_application_is_its_tools_in_any_order_and_its_opening_words():
    def caller(prompt, account=1, cache=1):
        return Caller.of(lay(prompt, cache=cache), account, KEYED)

    usual = caller("tool.a:50 tool.b:50 system:50 user:9")
    assert caller("tool.b:50 tool.a:50 system:90 system.more:9 user.other:9") == usual
    other = caller("tool.a:50 tool.b:50 system.other:50")
    assert (other.tools == usual.tools, other.application == usual.application) == (True, False)
    assert caller("tool.a:50 tool.c:50 system:50").tools != usual.tools
    assert caller("tool.a:50 tool.b:50 system:50", account=2).opening != usual.opening
    elsewhere = caller("tool.a:50 tool.b:50 system:50", cache=2)
    assert elsewhere.opening == usual.opening
    assert elsewhere.application != usual.application
    assert caller("user.a:9") == caller("user.b:9")


def test_names_keep_the_bits_that_releases_stored():
    caller = Caller.named(1, 5 << 32 | 9, 3 << 31 | 1 << 30 | 7 << 10 | 9)
    assert (caller, caller.application) == (Caller(1, 5, 0xB00007), 0xB00006)


def test_applications_with_the_same_tools_share_all_but_the_narrowest_context():
    def shared(*other):
        pairs = zip(contexts_of(*other), new(0, 1), strict=True)
        return [one == two for one, two in pairs]

    kind = PrefixKind(False, False, False)
    assert shared(Caller(1, 2, 4), kind, (0, 1)) == [True, True, False]
    assert shared(Caller(1, 4, 3), kind, (0, 1)) == [False, False, True]
    assert shared(CALLER, kind, (0, 2)) == [True, False, False]
    assert shared(CALLER, PrefixKind(True, False, False), (0, 1)) == [False, False, False]


def test_stored_evidence_speaks_for_every_usual_context_of_its_kind():
    old = {name for often in (1, 2, 3, 4, 8) for name in known(often)}
    assert set(usual_contexts(CALLER, PrefixKind(True, False, False))) == old
    fresh = {name for after in range(5) for name in new(0, after)}
    assert set(usual_contexts(CALLER, PrefixKind(False, False, False))) == fresh


def test_places_are_the_ends_of_sections_and_of_new_text_and_what_the_caller_chose():
    _, later = surveyed(lay(LONG_CHAT, theirs=marking(20)), hinted=[10])
    assert list(later) == [0, 1, 2, 5, 10, 20, *range(28, 40)]


def test_places_are_the_deepest_forks_and_where_the_request_parts_from_others():
    branch = {at: seen(is_fork=True) for at in range(10, 15)} | {16: seen(), 20: seen()}
    _, later = surveyed(lay(LONG_CHAT, unmarkable=[1, 5, 22]), branch)
    assert list(later) == [0, 1, 4, 5, 11, 12, 13, 14, 20, 21, 23, *range(28, 40)]


def test_a_prefix_under_the_minimum_is_no_place():
    assert list(surveyed(lay("system:100 user:100 user:900"))[1]) == [2]


def test_a_new_prefix_is_known_by_its_distance_from_the_ends():
    visits, later = surveyed(lay(LONG_CHAT), hinted=[10])
    assert [visits[at].contexts for at in (0, 1, 5, 6, 10, 28, 39)] == [
        *(new(-5, 1, in_head=True), new(-4, 2, in_head=True), new(0, 4, in_head=True)),
        *((), new(13, 4), new(11, 4), new(0, 4)),
    ]
    assert [later[5], later[38], later[39]] == [
        known(1, in_head=True),
        known(1),
        known(1, was_end=True),
    ]
    assert [at for at, each in visits.items() if each.is_end or each.is_fork or each.is_afresh] == [
        39
    ]


def test_a_request_either_extends_an_earlier_one_or_forks():
    layout = lay(CHAT)
    visits, later = surveyed(layout, {1: seen(is_end=True)})
    assert (visits[1].contexts, later[1]) == (known(1, was_end=True), known(2))
    assert (visits[3].contexts, visits[1].is_fork) == (new(0, 0, extends=True), False)
    visits, _ = surveyed(layout, {1: seen()})
    assert (visits[3].contexts, visits[3].prefix) == (new(0, 2), layout.ids[3])
    assert [at for at, each in visits.items() if each.is_fork] == [1]
    assert surveyed(layout, {0: seen(is_end=True)})[0][3].contexts == new(0, 0, extends=True)
    visits, later = surveyed(layout, {3: seen()})
    assert (visits[3].is_fork, later[3]) == (False, known(2, was_end=True))


def test_a_popular_prefix_is_a_context_of_its_own():
    layout = lay(CHAT)
    own = layout.ids[0]
    for visits, often in (3, 3), (4, 4), (7, 4), (8, 8), (50, 8):
        found, later = surveyed(layout, {0: seen(visits), 1: seen()})
        assert found[0].contexts == later[0] == (*known(often, in_head=True), own)
    found, later = surveyed(layout, {0: seen(2)})
    assert (found[0].contexts, later[0]) == (known(2, in_head=True), (*known(3, in_head=True), own))


def test_a_fork_inside_the_shared_messages_is_known_by_its_position():
    visits, _ = surveyed(lay(CHAT), {1: seen(is_fork=True), 2: seen()})
    assert (visits[1].contexts, visits[2].contexts) == (known(1, inside=2), known(1))


def test_yesterdays_visit_leaves_todays_run_looking_like_yesterdays():
    first, _ = surveyed(lay(CHAT))
    again, _ = surveyed(lay(CHAT), {0: seen(0), 3: seen(5, at=399)})
    assert [each.contexts for each in again.values()] == [each.contexts for each in first.values()]
    assert [each.is_afresh for each in again.values()] == [True, False, False, True]
    assert not surveyed(lay(CHAT), {3: seen()})[0][3].is_afresh


def test_of_a_long_request_only_the_ends_and_the_open_waits_are_visited():
    branch = {3: seen(contexts=(1,)), 4: seen(), 9: seen()}
    visits, _ = surveyed(lay("user:9 " * 120, unmarkable=[9]), branch)
    assert list(visits) == [3, *range(9, 58), *range(72, 120)]


def test_after_a_long_pause_the_turns_left_behind_begin_afresh_too():
    layout = lay(LONG_CHAT)
    visits, _ = surveyed(layout, {at: seen(at=at, until=at) for at in range(layout.last + 1)})
    assert visits[0].is_afresh
