from keepwarm.cache import tree as trees
from keepwarm.cache.bill import Entry
from keepwarm.cache.tree import Branch, Node, Tree, World, keep
from tests.support.layouts import lay


def test_a_request_finds_its_known_prefixes_in_order():
    tree, layout = Tree(), lay("system:9 user:9 user:9")
    last = tree.touch(layout.ids[2], 7, 5)
    assert tree.branch(layout) == {2: Node(7, 5, until=5)}
    first = tree.touch(layout.ids[0], 7, 6)
    assert list(tree.branch(layout).items()) == [(0, first), (2, last)]
    assert tree.branch(lay("system:9 user.other:9 user:9")) == {0: first}


def test_a_branch_leaves_out_the_turns_that_its_conversation_has_left_behind(monkeypatch):
    monkeypatch.setattr(trees, "_DEEPEST", 2)
    tree, layout = Tree(), lay("system:9" + " user:9" * 6)
    for turn, prefix in enumerate(layout.ids):
        tree.touch(prefix, 7, turn)
    assert list(tree.branch(layout)) == [5, 6]
    for index, at in (0, 6), (2, 5), (3, 4):  # as by a marker, or by another conversation
        tree.touch(layout.ids[index], 7, at)
    assert list(tree.branch(layout)) == [0, 2, 5, 6]


def test_a_branch_keeps_every_prefix_that_may_still_be_cached(monkeypatch):
    monkeypatch.setattr(trees, "_DEEPEST", 1)
    layout = lay("system:9 user:9 user:9 user:9")
    tree = Tree({layout.ids[0]: Node(7, 0)})  # as an earlier release saved it
    keep(tree.touch(layout.ids[1], 7, 0), World.OWN, Entry(0, 3600))
    keep(tree.touch(layout.ids[2], 7, 9), World.OWN, Entry(9, 300))
    tree.touch(layout.ids[3], 7, 1000)
    assert list(tree.branch(layout)) == [0, 1, 3]


def test_an_entry_lives_in_its_own_world_until_its_lifetime_is_over():
    tree = Tree()
    keep(tree.touch(1, 0, 0), World.OWN, Entry(100, 300))
    assert [tree.holds(1, World.OWN, now) for now in (399, 400)] == [True, False]
    assert not tree.holds(1, World.REAL, 100)
    assert not tree.holds(2, World.OWN, 100)


def test_the_latest_use_counts_in_whatever_order_it_is_heard():
    node = Node(0, 0)
    keep(node, World.OWN, Entry(1, 300))
    for entry in Entry(5, 300), Entry(9, 3600), Entry(9, 300), Entry(7, 3600):
        keep(node, World.REAL, entry)
    branch = Branch({3: node, 4: Node(0, 0)})
    assert branch.entries[World.REAL] == {3: Entry(9, 300)}
    assert branch.entries[World.OWN] == {3: Entry(1, 300)}


def test_the_longest_unvisited_are_evicted(monkeypatch):
    monkeypatch.setattr(trees, "CAPACITY", 2)
    tree = Tree()
    for at, prefix in enumerate([1, 2, 3, 1, 4]):
        tree.touch(prefix, 0, at)
    assert [node.at for node in tree.evict()] == [1, 2]
    assert list(tree.nodes) == [1, 4]


def test_the_waits_of_a_quiet_application_outlast_a_flood(monkeypatch):
    monkeypatch.setattr(trees, "CAPACITY", 6)
    monkeypatch.setattr(trees, "_QUIET", 2)
    tree = Tree({prefix: Node(7, 0, contexts=(1,)) for prefix in (1, 2, 3)})
    for prefix in range(10, 110):
        tree.touch(prefix, 8, 0).contexts = (1,)
        tree.evict()
    assert sorted(tree.nodes) == [2, 3, 106, 107, 108, 109]


def test_a_flood_of_tiny_applications_stays_within_the_capacity(monkeypatch):
    monkeypatch.setattr(trees, "CAPACITY", 40)
    tree = Tree({prefix: Node(prefix, 0, contexts=(1,)) for prefix in range(42)})
    assert [node.application for node in tree.evict()] == [16, 33]  # each after sixteen are spared
    assert len(tree._sizes) == 40
