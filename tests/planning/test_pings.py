from keepwarm.planning import pings
from keepwarm.planning.pings import Schedule, Series, ping_interval
from keepwarm.planning.places import Caller

CALLER = Caller(1, 0, 64)


def series(entry, conversation=None, began=0, is_alone=False):
    name = conversation or f"chat {entry}"
    return Series(CALLER, name, [0, 0, entry], 300, began, began + 290, 2, 10, is_alone)


def schedule_of(*all_series):
    schedule = Schedule()
    for each in all_series:
        schedule.add(each)
    return schedule


def test_a_ping_goes_a_little_ahead_of_expiry():
    seconds = 10, 60, 300, 900, 3600
    assert [ping_interval(each) for each in seconds] == [5, 50, 290, 870, 3540]


def test_pings_go_in_order_until_none_is_left():
    schedule, times = schedule_of(series(1, began=50), series(2)), []
    for _ in range(4):
        first = schedule.first()
        times.append((first.prefixes[-1], first.due))
        schedule.sent(first, first.due)
    assert times == [(2, 290), (1, 340), (2, 580), (1, 630)]
    assert (schedule.first(), list(schedule)) == (None, [])


def test_a_series_replaces_those_of_its_entry_or_conversation():
    old, other, new = series(1), series(3), series(1, "chat 2")
    schedule = schedule_of(old, series(2), other, new)
    schedule.drop(old)
    assert list(schedule) == [other, new]
    schedule.overtake(1, {"chat 1", 2})
    assert list(schedule) == [other, new]


def test_only_a_later_call_ends_a_series():
    schedule = schedule_of(first := series(1, began=5), series(2, began=5), series(3, began=5))
    schedule.overtake(4, {1})
    schedule.overtake(5, {1})  # its own call, heard of again
    schedule.overtake(6, {2, "chat 3", CALLER.application})
    assert list(schedule) == [first]


def test_any_call_ends_the_series_of_an_application_with_one_conversation_at_a_time():
    schedule = schedule_of(series(1, is_alone=True))
    schedule.overtake(1, {CALLER.application})
    assert list(schedule) == []


def test_a_call_that_was_overtaken_before_its_reply_began_gets_no_pings():
    schedule = Schedule()
    schedule.overtake(5, {1, 2})
    for each in series(1, began=4), series(2, began=5), series(3, began=4):
        schedule.add(each)
    assert [each.prefixes[-1] for each in schedule] == [2, 3]


def test_memory_is_bounded_and_the_oldest_series_goes_first(monkeypatch):
    monkeypatch.setattr(pings, "MAX_SERIES", 2)
    schedule = schedule_of(*(series(entry, began=-entry) for entry in range(1, 21)))
    assert [each.prefixes[-1] for each in schedule] == [19, 20]
    assert schedule.first().prefixes[-1] == 20
    assert (len(schedule._due) <= 4, len(schedule._by_name)) == (True, 4)
