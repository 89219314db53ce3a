"""What traffic costs in the simulator, where other traffic could mislead the planner."""

from itertools import product

import pytest

from benchmarks.workloads import said, text, traffic_of
from keepwarm import Settings
from keepwarm.tools.replay.play import play


def cost(rows):
    traffic, _ = traffic_of(sorted(rows, key=lambda row: row[0]), "claude-sonnet-4-6")
    return play(traffic, Settings()).share


def chat(name, system, times):
    messages = [said("system", system), said("user", text(2000, name))]
    for at in times:
        yield at, name, {"messages": list(messages)}
        messages += said("assistant", f"Done at {at}."), said("user", "Go on.")


@pytest.mark.parametrize(("runs", "most"), [(2, 1.06), (3, 1.1), (4, 1.25), (5, 1.25), (12, 0.7)])
def test_a_batch_gets_a_long_lifetime_only_once_it_keeps_running(runs, most):
    items = product(range(runs), range(30))
    assert cost(row for r, n in items for row in chat(n, "Sum up.", [900 * r + 3 * n])) < most


def test_new_chats_are_marked_again_from_the_first_second_turn():
    starts = range(0, 300, 3)
    # The first 30 go mostly unmarked, which costs 1.125 a turn. The others cost 0.675.
    assert cost(row for at in starts for row in chat(at, "Help.", [at, at + 90])) < 0.81


def test_two_applications_that_open_alike_cost_about_what_they_do_apart():
    def system(job):
        return text(600, "preamble") + text(200, job)

    chats = [r for n in range(30) for r in chat(n, system("chat"), [20 * n, 20 * n + 9])]
    jobs = [r for n in range(120) for r in chat(f"job {n}", system("job"), [5 * n + 1])]
    apart = (len(chats) * cost(chats) + len(jobs) * cost(jobs)) / len(chats + jobs)
    assert cost(chats + jobs) < apart + 0.03
