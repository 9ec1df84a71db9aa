"""Group commit: one thread commits whatever an event loop has appended since the last commit."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

from refold.store.interface import Append, Store, StoreError

GROUP_BYTES = 16 * 2**20
"""A commit takes no further batch once it has this many bytes of bodies and rows."""
CLOSE_SECONDS = 5.0
"""For how long closing waits for commits. Closing the store then fails those that are left."""

_Entry = tuple[Sequence[Append], asyncio.Future[int]]


class Writer:
    """`append` belongs to one event loop. Batches commit in the order of their appending."""

    def __init__(self, store: Store, *, loop_may_block: bool = False) -> None:
        """A loop that is not the host's commits to a local store itself: passing each commit to a
        thread and back takes a third as long as the commit."""
        self._inline = loop_may_block and store.local
        self.latency = 0.0
        """A moving average of the seconds that a commit takes."""
        self._store = store
        self._closed = False
        self._lock = threading.Lock()
        self._gathered: list[_Entry] = []
        self._inbox: SimpleQueue[list[_Entry] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="refold-writer", daemon=True)
        self._thread.start()

    def append(self, batch: Sequence[Append]) -> asyncio.Future[int]:
        """Resolves with the size of the log once the batch is on disk, or raises why it is not.

        Cancelling the future does not take the batch back.
        """
        loop = asyncio.get_running_loop()
        future: asyncio.Future[int] = loop.create_future()
        with self._lock:
            if self._closed or not (self._gathered or self._thread.is_alive()):
                future.set_exception(StoreError("the log is closed, or was opened before a fork"))
                return future
            if not self._gathered:
                loop.call_soon(self._hand_over)  # after the rest of this pass of the loop
            self._gathered.append((batch, future))
        return future

    def close(self) -> None:
        """Commit what was appended, and end the thread. Blocks; any thread may call it."""
        with self._lock:
            self._closed = True
        self._hand_over()
        self._inbox.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _hand_over(self) -> None:
        with self._lock:
            gathered, self._gathered = self._gathered, []
            if self._inline:
                waiting = deque(gathered)
                while waiting:
                    self._commit(waiting)
            elif gathered:
                self._inbox.put(gathered)

    def _work(self) -> None:
        waiting: deque[_Entry] = deque()
        closing = False
        while waiting or not closing:
            while not closing and not (waiting and self._inbox.empty()):
                entries = self._inbox.get()
                closing = entries is None
                waiting.extend(entries or ())
            if waiting:
                self._commit(waiting)

    def _commit(self, waiting: deque[_Entry]) -> None:
        group: list[_Entry] = []
        results: Sequence[int | BaseException]
        started = time.perf_counter()
        try:
            total = 0
            while waiting and total < GROUP_BYTES:
                group.append(waiting.popleft())
                total += _weight(group[-1][0])
            results = self._store.commit([batch for batch, _ in group])
        except BaseException as error:
            results = [_as_store_error(error) for _ in group]
        seconds = time.perf_counter() - started
        self.latency += (seconds - self.latency) / 8 if self.latency else seconds
        loop = group[0][1].get_loop()
        if asyncio._get_running_loop() is loop:
            _resolve(group, results)
            return
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(_resolve, group, results)


def _weight(batch: Sequence[Append]) -> int:
    total = 0
    for append in batch:
        total += 256 + len(append.body)
        if append.rows:
            total += sum(len(key) + len(value or b"") for key, value in append.rows.items())
    return total


def _as_store_error(error: BaseException) -> StoreError:
    """A fresh one for each waiter, since raising an exception adds to its traceback."""
    if isinstance(error, StoreError):
        failure = type(error)(str(error))
    else:
        failure = StoreError(f"the commit failed: {error!r}")
    failure.__cause__ = error
    return failure


def _resolve(group: list[_Entry], results: Sequence[int | BaseException]) -> None:
    for (_, future), result in zip(group, results, strict=True):
        if future.done():
            continue
        if isinstance(result, int):
            future.set_result(result)
        else:
            future.set_exception(result)
