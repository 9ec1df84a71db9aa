"""Sharing the interpreter. Beside one busy thread, a commit takes many times as long."""

import time

WINDOW_SECONDS = 0.02
BUSY_SHARE = 0.05
WARY_SECONDS = 0.25
REST_PER_WORK = 4
MAX_REST_SECONDS = 0.05


class Pace:
    """Long work takes a fifth of the time while other threads compute, and else all of it."""

    def __init__(self) -> None:
        self._crowded_until = 0.0
        self._since, self._own = time.monotonic(), time.thread_time()
        self._others = time.process_time() - self._own

    def rest(self) -> None:
        """Call it after each millisecond or so of work."""
        now, own = time.monotonic(), time.thread_time()
        if now - self._since >= WINDOW_SECONDS:
            others = time.process_time() - own
            if others - self._others > BUSY_SHARE * (now - self._since):
                self._crowded_until = now + WARY_SECONDS
            self._since, self._others = now, others
        if now < self._crowded_until:
            time.sleep(min(max(own - self._own, 0) * REST_PER_WORK, MAX_REST_SECONDS))
        self._own = own
