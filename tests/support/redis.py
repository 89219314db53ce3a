"""Private Redis servers, which a test can stop, freeze and start again."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.servers import free_port


def need_redis():
    """The server's program, or a skip that says what is missing."""
    program = os.environ.get("TEST_REDIS_SERVER")
    if not program:
        pytest.skip("no redis-server (set TEST_REDIS_SERVER; see docs/development.md)")
    return program


class RedisServer:
    """It keeps nothing across a restart, unless a test sends SAVE."""

    def __init__(self, program, folder, password=None, options=()):
        self.port, self._password = free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), "--requirepass", password or "", *options]
        self._process = None

    def client(self):
        from redis import Redis

        return Redis.from_url(self.url, socket_timeout=10)

    def start(self):
        from redis import RedisError

        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while True:
            try:
                with self.client() as client:
                    client.ping()
                return
            except RedisError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        """Connections still open, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


@contextmanager
def redis_running(folder, program=None, **options):
    server = RedisServer(program or need_redis(), folder, **options)
    try:
        server.start()
        yield server
    finally:
        server.stop()
