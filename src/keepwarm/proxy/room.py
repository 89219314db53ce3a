"""Bounds the memory of the large bodies that are open at once: the rest wait their turn."""

import asyncio
from collections import deque


class Room:
    def __init__(self, size: int) -> None:
        self.free = size
        self.queue: deque[tuple[Claim, int, asyncio.Future[None]]] = deque()

    def admit(self) -> None:
        while self.queue:
            claim, size, turn = self.queue[0]
            if not turn.cancelled():
                if size > self.free:
                    return
                self.free -= size
                claim.held = size
                turn.set_result(None)
            self.queue.popleft()


class Claim:
    """One call's share. It is taken once and then only shrinks, so no two wait for each other."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.held = 0

    async def take(self, size: int) -> None:
        if not self.held:
            turn = asyncio.get_running_loop().create_future()
            self._room.queue.append((self, size, turn))
            self._room.admit()
            await turn

    def keep(self, size: int) -> None:
        spare = max(0, self.held - size)
        self.held -= spare
        self._room.free += spare
        self._room.admit()
