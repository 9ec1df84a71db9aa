"""Waking those who wait on runs."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from refold.events.ids import RunId
from refold.projections.results import RunResult

News = RunResult | BaseException | None
Waiting = dict[RunId, set[asyncio.Future[News]]]


class Watchers:
    def __init__(self) -> None:
        self._for_rest: Waiting = {}
        self._for_anything: Waiting = {}

    @contextmanager
    def watching(
        self, runs: Iterable[RunId], *, closely: bool = False
    ) -> Iterator[asyncio.Future[News]]:
        """A future for when one of these runs comes to rest or, `closely`, does anything."""
        waiting, runs = self._for_anything if closely else self._for_rest, tuple(runs)
        future: asyncio.Future[News] = asyncio.get_running_loop().create_future()
        for run_id in runs:
            waiting.setdefault(run_id, set()).add(future)
        try:
            yield future
        finally:
            for run_id in runs:
                waiting[run_id].discard(future)
                if not waiting[run_id]:
                    del waiting[run_id]

    def runs(self) -> set[RunId]:
        return self._for_rest.keys() | self._for_anything.keys()

    def stir(self, run_id: RunId) -> None:
        if self._for_anything:
            _wake(self._for_anything, run_id, None)

    def announce(self, run_id: RunId, news: News) -> None:
        _wake(self._for_rest, run_id, news)
        _wake(self._for_anything, run_id, news)


def _wake(waiting: Waiting, run_id: RunId, news: News) -> None:
    for future in waiting.get(run_id, ()):
        if not future.done():
            future.set_result(news)
