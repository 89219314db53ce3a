"""A private PostgreSQL cluster. TEST_POSTGRES_BIN names the folder that has `initdb`."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

PASSWORD = "dummy-s3cret"


class Cluster:
    """`with Cluster() as cluster:` runs one on a free loopback port, and then removes it."""

    def __init__(self):
        self._programs = Path(os.environ["TEST_POSTGRES_BIN"])
        self._names = count()
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to be root
        self._folder = Path(tempfile.mkdtemp(prefix="keepwarm-postgres-"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.running = False

    def __enter__(self):
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            *("initdb", "-D", "data", "-U", "keepwarm", "--pwfile=password", "-A", "password"),
            *("-E", "UTF8", "--no-locale", "--no-sync"),
        )
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            # With no fsync a commit still outlives the server, though not the machine.
            settings.write(
                f"port={self.port}\nlisten_addresses='127.0.0.1'\n"
                "unix_socket_directories=''\nfsync=off\n"
            )
        self.start()
        self.new_database()
        return self

    def __exit__(self, *error):
        self.stop(abruptly=True)
        shutil.rmtree(self._folder)

    def new_database(self, drop_last=False):
        """Point `url` at an empty database."""
        import psycopg

        server, name = f"postgresql://keepwarm:{PASSWORD}@127.0.0.1:{self.port}", next(self._names)
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            if drop_last:
                connection.execute(f"DROP DATABASE ledger{name - 1} WITH (FORCE)")
            connection.execute(f"CREATE DATABASE ledger{name}")
        self.url = f"{server}/ledger{name}"
        return self.url

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log")
            self.running = True

    def stop(self, abruptly=False):
        """Abruptly is as in a crash: no checkpoint, and recovery at the next start."""
        if self.running:
            self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate" if abruptly else "fast")
            self.running = False

    @contextmanager
    def frozen(self):
        """Connections are accepted, and nothing is answered."""
        import psutil

        server = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
        server.suspend()
        children = server.children()
        try:
            _signal(children, signal.SIGSTOP)
            yield
        finally:
            _signal([*children, server], signal.SIGCONT)

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._programs / program, *arguments],
            cwd=self._folder,
            user=self._user,
            env={"PATH": os.defpath},
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == 0, done.stdout + done.stderr


def _signal(processes, number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


@pytest.fixture(scope="session")
def postgres_cluster():
    if not os.environ.get("TEST_POSTGRES_BIN"):
        pytest.skip("TEST_POSTGRES_BIN does not name the folder of PostgreSQL's programs")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres(postgres_cluster):
    """A running cluster, whose `url` is a fresh database."""
    postgres_cluster.start()
    postgres_cluster.new_database(drop_last=True)
    return postgres_cluster
