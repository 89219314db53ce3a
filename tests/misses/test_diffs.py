from hypothesis import given
from hypothesis import strategies as st

from keepwarm.misses.diffs import diffs_in

TEXT = st.lists(st.sampled_from(["a", "b", "12", " ", " ", "\n", "é"]), max_size=30).map("".join)


@given(TEXT, TEXT)
def test_undoing_the_edits_gives_the_old_text(old, new):
    undone = new
    for diff in reversed(list(diffs_in(old, new)) if old != new else []):
        undone = undone[: diff.offset] + diff.old + undone[diff.offset + diff.length :]
    assert undone == old


def test_a_renamed_key_is_no_reordering():
    [diff] = diffs_in({"properties": {"a": {}}}, {"properties": {"b": {}}})
    assert diff.kind == "other"
