"""Opens the store of learned state, loads a `learned_file`, and compacts lessons to a snapshot."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

from keepwarm.engine.batch_starts import Pruned
from keepwarm.engine.core import Engine
from keepwarm.engine.memory import FORMAT
from keepwarm.errors import KeepwarmError, install_command
from keepwarm.lazy import lazy
from keepwarm.settings import Settings
from keepwarm.sharing.learned import Batch, Damaged, Snapshot, pack, secret_id, unpack
from keepwarm.sharing.lesson_file import LessonFile
from keepwarm.sharing.lessons import LessonStore, Newer, News, StoreError
from keepwarm.sharing.redis_lessons import RedisLessons
from keepwarm.sharing.redis_link import RedisLink
from keepwarm.sharing.secret import machine_secret

log = logging.getLogger("keepwarm")

MAX_ACCOUNTS = 1024
MAX_FILE_BYTES = 256 << 20


class Archive:
    def __init__(
        self, settings: Settings, folder: Path, clock: Callable[[], float] = time.time
    ) -> None:
        self.settings, self._clock = settings, clock
        given = settings.secret and settings.secret.encode(errors="surrogatepass")
        secret = given or machine_secret(folder)
        self.key = blake2b(secret or os.urandom(32), digest_size=32).digest()
        self._secret_id = secret_id(self.key)
        self.store: LessonStore | None = None
        self.link: RedisLink | None = None
        in_fleet = settings.shared_state not in ("auto", "off")
        if in_fleet and (lack := lack_for_redis(settings)):
            log.warning("%s Until then, only the processes of this machine share state.", lack)
            in_fleet = False
        if in_fleet:
            self.link = RedisLink(settings.shared_state, self._secret_id)
            self.store = RedisLessons(self.link)
        # Hashes under a secret that ends with this process are of no use to any other.
        elif settings.shared_state != "off" and secret:
            self.store = LessonFile(folder / f"learned-{self._secret_id}.db")

    @lazy
    def blank(self) -> Snapshot:
        return Snapshot(self._secret_id, [], self.new_engine().snapshot())

    def new_engine(self) -> Engine:
        return Engine(self.settings, self._clock, secret=self.key)

    def load(self, path: Path, engine: Engine) -> Snapshot:
        """Give `engine` what a shipped file holds, or raise an error that says why not."""
        try:
            with path.open("rb") as file:
                snapshot = unpack(file.read(MAX_FILE_BYTES), Snapshot)
            if snapshot.secret_id != self._secret_id:
                here = "another is set here" if self.settings.secret else "none is set here"
                raise KeepwarmError(
                    f"it needs the secret that it was saved under, and {here}; "
                    "set KEEPWARM_SECRET to that one"
                )
            engine.restore(snapshot.state)
        except (OSError, KeepwarmError) as error:
            why = str(getattr(error, "strerror", error)).rstrip(".")
            raise KeepwarmError(f"Cannot use the learned file {path}: {why}.") from None
        return snapshot

    def restart(self, restore: Callable[[bytes], None], stored: bytes) -> Snapshot:
        """`restore` the store's snapshot. If it is unreadable and not newer, drop the store."""
        assert self.store is not None
        try:
            snapshot = unpack(stored, Snapshot)
            _refuse_newer([snapshot.state])
            restore(snapshot.state)
        except Newer:
            raise
        except KeepwarmError:
            self.store.discard()
            raise StoreError("its snapshot was damaged or too old, and it is begun again") from None
        return snapshot

    def fold(self, *, erase: bool = False) -> Snapshot:
        """Compact the store into a snapshot with a spare engine, and return that."""
        assert self.store is not None
        news, engine = self.store.read(None), self.new_engine()
        stored = news.snapshot
        accounts = [] if stored is None else self.restart(engine.restore, stored).accounts
        for batch in batches_in(news):
            engine.learn(batch.lessons)
            accounts += batch.accounts
        snapshot = self._snapshot_of(engine, accounts)
        if news.batches:
            self.store.compact(pack(snapshot), news.cursor, erase=erase)
        return snapshot

    def for_shipping(self) -> Snapshot:
        """A snapshot with no session, tenant or label in it, since `prune` cannot reach a copy."""
        snapshot, engine = self.fold(), self.new_engine()
        engine.restore(snapshot.state)
        if engine.memory.batches.forget_names(Pruned(0)):
            return self._snapshot_of(engine, snapshot.accounts)
        return snapshot

    def forget_names(self, tenant: str | None, before: float | None) -> None:
        """Forget the sessions, tenants and labels of batches, in the running workers too."""
        if self.store is None:
            return
        engine = self.new_engine()
        memory = engine.memory
        pruned = Pruned(
            self._clock(), None if tenant is None else memory.keyed(ascii(tenant)), before
        )
        with closing(self.store):
            engine.restore(self.fold().state)
            if memory.batches.forget_names(pruned):
                memory.tell(pruned)
                self.store.append(pack(Batch(os.urandom(8), [], engine.take_lessons())))
                self.fold(erase=True)

    def replace_snapshot(self, engine: Engine, accounts: list[str], cursor: str) -> None:
        """Compact the store from a working engine, which spares replaying the log."""
        assert self.store is not None
        with suppress(Damaged):  # a snapshot that is damaged or absent is simply replaced
            _refuse_newer([unpack(self.store.read(None).snapshot or b"", Snapshot).state])
        self.store.compact(pack(self._snapshot_of(engine, accounts)), cursor)

    def _snapshot_of(self, engine: Engine, accounts: list[str]) -> Snapshot:
        latest = list(dict.fromkeys(reversed(accounts)))[:MAX_ACCOUNTS]
        return Snapshot(self._secret_id, latest[::-1], engine.snapshot())


def lack_for_redis(settings: Settings) -> str | None:
    if not settings.secret:
        return (
            "shared_state names Redis, but no secret is set, and replicas can share only under "
            "one secret. Give them all the same KEEPWARM_SECRET."
        )
    if find_spec("redis") is None:
        return f"shared_state names Redis, which needs an extra: {install_command('redis')}"
    return None


def batches_in(news: News) -> Iterator[Batch]:
    """A damaged batch costs only its own lessons. One in a newer format is an error."""
    for data in news.batches:
        with suppress(Damaged):
            batch = unpack(data, Batch)
            _refuse_newer(batch.lessons)
            yield batch


def _refuse_newer(items: list[bytes]) -> None:
    if any(item[:1] > bytes([FORMAT]) for item in items):
        raise Newer
