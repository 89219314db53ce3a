"""One connection to Redis or Valkey, which runs scripts and fails with `StoreError`."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from keepwarm.sharing.lessons import StoreError

if TYPE_CHECKING:
    from redis import Redis

TIMEOUT = 2.0  # seconds, to connect and for each answer
SECRET_SEEN_FOR = 600

_COUNT_SECRETS = """
local now = redis.call('TIME')[1]
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[2])
return redis.call('ZCARD', KEYS[1])
"""


class RedisLink:
    """One thread uses it at a time. It never retries: whoever calls knows what is safe to."""

    def __init__(self, url: str, secret_id: str) -> None:
        self._url, self._secret_id = url, secret_id
        self.name = f"Redis at {urlsplit(url).netloc.rpartition('@')[2]}"
        # The number is that of the keys' layout.
        self.prefix = f"keepwarm:1:{{{secret_id}}}:"
        self._client: Redis | None = None

    def run(self, script: str, keys: Sequence[str], *arguments: bytes | str | float) -> Any:
        from redis import RedisError

        try:
            client = self._client = self._client or self._connect()
            return client.register_script(script)(keys, arguments)
        except (RedisError, OSError, TypeError, ValueError) as error:
            self.close()
            raise StoreError(f"{self.name} {_what_happened(error)}") from None

    def another(self) -> "RedisLink":
        """To the same server, for another thread."""
        return RedisLink(self._url, self._secret_id)

    def warn_of_other_secrets(self) -> bool:
        """Say that this secret is in use, and warn if another lately was. True if it warned."""
        count = self.run(_COUNT_SECRETS, ["keepwarm:secrets"], self._secret_id, SECRET_SEEN_FOR)
        if count > 1:
            logging.getLogger("keepwarm").warning(
                "Another keepwarm uses %s with a different secret, so the two share no lessons "
                "or budgets. Give every replica the same KEEPWARM_SECRET, or give each fleet a "
                "database number of its own.",
                self.name,
            )
        return bool(count > 1)

    def close(self) -> None:
        """The next use connects again."""
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def _connect(self) -> "Redis":
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        return Redis.from_url(
            self._url,
            protocol=2,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
        )


def _what_happened(error: Exception) -> str:
    from redis import exceptions

    if isinstance(error, exceptions.AuthenticationError):
        return "needs another user name or password"
    if isinstance(error, exceptions.TimeoutError):
        return f"gave no answer in {TIMEOUT:g} seconds"
    if isinstance(error, TypeError | ValueError):
        return "has an option in its URL that redis-py does not take"
    if isinstance(error, exceptions.ConnectionError | OSError):
        return f"cannot be reached: {str(error).rstrip('.')}"
    if isinstance(error, exceptions.ResponseError):
        # A server that does not know AUTH goes on to quote its arguments.
        return f"answered: {str(error).partition(', with args')[0][:120]}"
    return "does not speak Redis's protocol"
