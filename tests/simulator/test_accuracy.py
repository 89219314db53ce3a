from benchmarks.simulator_accuracy import cause, compare


def test_the_simulator_agrees_with_the_recorded_claude_api():
    comparisons = compare()
    assert len(comparisons) >= 50
    assert sum(c.close for c in comparisons) >= 0.9 * len(comparisons)
    assert [c.exchange["id"] for c in comparisons if cause(c) == "unexplained"] == []
