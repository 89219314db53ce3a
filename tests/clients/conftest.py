import time

import pytest

import keepwarm
from keepwarm.clients import finishing
from keepwarm.runtime.unseen import warn_unseen
from tests.clients.stored import Scripted
from tests.clients.upstream import Upstream, listening


class Records(list):
    def wait_for(self, count):
        deadline = time.monotonic() + 10
        while len(self) < count and time.monotonic() < deadline:
            time.sleep(0.005)
        assert len(self) == count
        return self


@pytest.fixture(autouse=True)
def unwarned():
    warn_unseen.cache_clear()


@pytest.fixture
def records():
    found = Records()
    stop = keepwarm.subscribe(lambda e: e.type == "token_usage" and found.append(e.record))
    yield found
    stop()
    left_open = len(finishing._unfinished)
    finishing._unfinished.clear()
    assert not left_open


@pytest.fixture
def upstream():
    upstream = Upstream()
    with listening(upstream.answer) as upstream.url:
        yield upstream
        upstream.release.set()


@pytest.fixture
def way(request):
    yield getattr(request, "param", "wrap")
    keepwarm.uninstrument()


@pytest.fixture
async def connect(upstream, way):
    """Makes wrapped or instrumented clients of the upstream, and closes them after the test."""
    made = []

    def connect(kind, *, url=None, budgets=None, hints=None, **options):
        url = url or upstream.url
        settings = keepwarm.Settings(
            ledger="off",
            providers={"mock": {"base_url": url, "profile": kind.profile}},
            **({"budgets": budgets} if budgets else {}),
        )
        client = kind.make(url, **options)
        if way == "wrap":
            client = keepwarm.wrap(client, settings=settings, **hints or {})
        else:
            keepwarm.instrument(settings=settings, **hints or {})
        made.append((kind, client))
        return client

    yield connect
    for kind, client in made:
        await kind.close(client)


@pytest.fixture
def scripted(tmp_path):
    scripted = Scripted(tmp_path / "ledger.db")
    with scripted.stack:
        yield scripted
