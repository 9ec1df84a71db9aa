"""Sharing the interpreter. Beside one busy thread, a commit takes many times as long."""

import time

WINDOW_SECONDS = 0.02
BUSY_SHARE = 0.1
REST_PER_WORK = 3
MAX_REST_SECONDS = 0.05


class Pace:
    """Long work takes a quarter of the time while other threads compute, and else all of it."""

    def __init__(self) -> None:
        self._crowded = False
        self._since, self._own = time.monotonic(), time.thread_time()
        self._others = time.process_time() - self._own

    def rest(self) -> None:
        """Call it after each millisecond or so of work."""
        now, own = time.monotonic(), time.thread_time()
        if now - self._since >= WINDOW_SECONDS:
            others = time.process_time() - own
            self._crowded = others - self._others > BUSY_SHARE * (now - self._since)
            self._since, self._others = now, others
        if self._crowded:
            time.sleep(min(max(own - self._own, 0) * REST_PER_WORK, MAX_REST_SECONDS))
        self._own = own
