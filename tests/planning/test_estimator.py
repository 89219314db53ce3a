from pytest import approx  # noqa: PT013

from keepwarm.cache.tree import Node
from keepwarm.planning.estimator import AGES, Cell, LifeTable, Odds

PRIOR = list(AGES.values())  # for the ages that end at 3, 10, 30, 100, 300, 600 ... seconds


def waiting(count=1, at=100, contexts=(1,)):
    nodes = {prefix: Node(0, at) for prefix in range(count)}
    table = LifeTable(nodes)
    for prefix, node in nodes.items():
        table.visit(prefix, node, at, contexts)
    return table, nodes


def rates(table, now, contexts=(1,)):
    table.advance(now)
    return table.odds(contexts, now, {}).rates


def test_chances_compound_over_ages_and_are_even_within_one():
    odds = Odds([0.5, 0.5, *[0] * 9, 0.2])
    seconds = 0, 1.5, 3, 6.5, 10, 10_500, 43_200, 10**6
    assert [odds.within(each) for each in seconds] == approx(
        [0, 0.25, 0.5, 0.625, 0.75, 0.75, 0.8, 0.8]
    )


def test_a_prefix_that_has_only_begun_to_wait_is_no_failure():
    table, _ = waiting(50)
    assert rates(table, 100) == approx(PRIOR)
    assert rates(table, 100, contexts=(2,)) == PRIOR


def test_a_return_counts_as_a_whole_wait_against_two_of_the_prior():
    table, nodes = waiting()
    table.visit(0, nodes[0], 101, ())
    assert rates(table, 999) == approx([(1 + 2 * 0.14) / 3, *PRIOR[1:]], rel=1e-3)


def test_a_return_is_counted_at_the_age_that_the_wait_had_reached():
    table, nodes = waiting()
    table.advance(105)
    table.visit(0, nodes[0], 105, ())
    expected = [2 * 0.14 / 3, (1 + 2 * 0.22 / 1.14) / 3, 0.26]
    assert rates(table, 105)[:3] == approx(expected, rel=2e-3)
    assert (nodes[0].at, nodes[0].age) == (105, 0)


def test_early_silence_foretells_silence_up_to_five_minutes_and_no_further():
    table, _ = waiting(4)
    doubted = [rate / (1 + 2 * 0.14) for rate in PRIOR[1:5]]  # after two whole waits in vain
    assert rates(table, 101.5) == approx([0.07, *doubted, *PRIOR[5:]])


def test_each_context_refines_the_one_before():
    table = LifeTable({}, {1: [Cell(2, 2)], 2: [Cell(0, 6)], 3: [Cell(9, 0)]})
    assert rates(table, 0, (1,))[0] == approx(2.28 / 4)
    assert rates(table, 0, (1, 9, 2))[0] == approx(2 * 0.57 / 8)
    assert rates(table, 0, (3,))[0] == approx(9.28 / 11)  # each return was a wait


def test_a_wait_ends_after_the_last_age_even_across_a_restart():
    table, nodes = waiting()
    table = LifeTable(nodes, table.rows)
    table.advance(43_300)
    assert (nodes[0].age, nodes[0].contexts) == (11, (1,))
    table.advance(43_301)
    assert (nodes[0].age, nodes[0].contexts) == (0, ())
    assert [(c.returns, c.waited, c.waiting) for c in table.rows[1]] == [(0, 0.998, 0)] * 12


def test_restored_waits_age_in_order_of_time():
    nodes = {1: Node(0, 50, contexts=(1,)), 2: Node(0, 0, contexts=(1,))}
    LifeTable(nodes).advance(40)
    assert (nodes[1].age, nodes[2].age) == (0, 3)


def test_a_new_wait_is_not_aged_by_the_one_before():
    table, nodes = waiting()
    table.visit(0, nodes[0], 102, (1,))
    table.advance(104)
    assert nodes[0].age == 0
    table.advance(106)
    assert nodes[0].age == 1


def test_late_news_is_a_return_but_does_not_restart_the_wait():
    table, nodes = waiting()
    table.advance(105)
    table.visit(0, nodes[0], 99, (1,))
    assert (nodes[0].at, nodes[0].age, table.rows[1][1].returns) == (100, 1, 1)
    assert table.rows[1][1].waited == approx(1 - 0.998 * 4 / 7)


def test_an_evicted_prefix_counts_for_as_long_as_it_waited():
    table, nodes = waiting()
    table.forget(nodes.pop(0), 101.5)
    assert rates(table, 999)[0] == approx(0.28 / 2.5, rel=1e-3)


def test_old_evidence_fades_with_each_wait_that_ends():
    node = Node(0, 0)
    table = LifeTable({0: node}, {1: [Cell(500, 1000)]})
    table.visit(0, node, 0, (1,))
    table.forget(node, 0)
    assert table.rows[1] == [Cell(499, 998)]
