"""A real workload through a wrapped SDK, against the simulator."""

import json
import subprocess
import sys
from decimal import Decimal

import anthropic

import keepwarm
from keepwarm.simulator import Simulator
from keepwarm.simulator.translate import from_chat
from tests.support.workloads import timeline


def test_tau_airline_costs_under_15_percent_and_the_report_equals_the_bill():
    simulator = Simulator()
    with simulator.serve() as url:
        client = keepwarm.wrap(anthropic.Anthropic(base_url=url, api_key="dummy"))
        for _, _, request in timeline("tau-airline"):
            client.messages.create(**from_chat(request, "anthropic", "claude-sonnet-4-6")[1])
    keepwarm.flush()
    command = [sys.executable, "-m", "keepwarm", "report", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    bill = simulator.total()
    print(f"share of the uncached input cost: {bill.share:.4f}")
    assert bill.share <= 0.15
    assert report["calls"] == bill.calls == 642
    assert Decimal(report["input_cost"]) == bill.input_usd
    assert (report["cache_read"], report["cache_write"]) == (bill.cache_read, bill.cache_write)
