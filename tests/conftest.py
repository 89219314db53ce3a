import gc
import os
import re
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from keepwarm.ledger import writer
from keepwarm.runtime import budget_stores, ladder, process, sharing
from tests.support.postgres import postgres, postgres_cluster  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FOREIGN = ("ANTHROPIC_", "OPENAI_", "AZURE_", "AWS_", "GOOGLE_", "GEMINI_", "CLOUD", "KEEPWARM_")
AUTHORITY = Path(__file__).parent / "support" / "authority.pem"


def pytest_configure():
    # A run in the background ignores these, and so would the programs that tests start and signal.
    for name in "SIGINT", "SIGQUIT", "SIGHUP":
        if (number := getattr(signal, name, None)) and signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Every client and proxy loads the trusted certificates, and a machine's take up to 0.1 s.
    for name in "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS":
        os.environ.pop(name, None)
    os.environ["SSL_CERT_FILE"] = str(AUTHORITY)
    # With this set, each program that a test starts would compile keepwarm again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since a worker often waits for a server or a timeout."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores + 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """llama.cpp has one cache, so in a parallel run its tests take turns on one worker."""
    for item in items:
        if hasattr(item.module, "need_llama"):
            item.add_marker(pytest.mark.xdist_group("llama"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing the SDKs makes many objects, and next to no garbage
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Keep what earlier tests left out of this one's logs, flushes, forks and collections."""
    budget_stores.close_all()  # or one would warn here that its Redis has stopped
    for left_over in process._recent, sharing._exchanges, writer._writers, budget_stores._stores:
        left_over.clear()
    with ladder.pricer._lock:
        ladder.pricer.start_afresh()
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # the same for every test, though keepwarm's commands change it


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the machine's credentials, proxies, settings or ledger."""
    for name in list(os.environ):
        if name.startswith(FOREIGN) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / "keepwarm-home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config-home"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skips_in_ci((yield))


def _forbid_skips_in_ci(report):
    allowed = os.environ.get("TEST_ALLOWED_SKIPS")
    if allowed and report.skipped and re.search(allowed, str(report.longrepr)):
        return report
    if report.skipped and os.environ.get("TEST_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
