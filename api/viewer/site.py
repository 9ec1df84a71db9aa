"""The viewer's addresses, and what each answers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from refold.events.errors import InvalidInput, NotFound, RefoldError
from refold.events.ids import RunId
from refold.events.values import describe
from refold.projections.log import Log, reader_of
from refold.viewer import listing
from refold.viewer.page import Wanted, run_page
from refold.viewer.reading import read_run
from refold.viewer.rendering import pretty, render
from refold.viewer.states import Keys
from refold.viewer.verifier import Verification, Verifier

T = TypeVar("T")
Finder = Callable[[Log, str], RunId]
"""From what a person typed to a run."""


def _parsed(query: QueryParams, kind: type[T]) -> T:
    try:
        return msgspec.convert({k: v for k, v in query.items() if v}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"this address is not understood: {error}") from None


class Site:
    def __init__(self, log: Log, keys: Keys, find: Finder) -> None:
        self._log, self._keys, self._find = log, keys, find
        self.account = reader_of(log).account
        self.verifier = Verifier(reader_of(log).store)

    def application(self) -> Starlette:
        pages = {
            "/": self._runs,
            "/pending": self._pending,
            "/run": self._run,
            "/compare": self._compare,
            "/verification": lambda query: self._page("verification"),
            "/request.json": self._request,
            "/record.json": self._record,
            "/{other:path}": self._nothing,
        }
        return Starlette(routes=[Route(path, self._endpoint(page)) for path, page in pages.items()])

    def verification(self) -> Verification | None:
        """It covers all accounts, so one account is told nothing of it."""
        return self.verifier.status() if self.account is None else None

    def _endpoint(self, page: Callable[[QueryParams], Response]) -> Callable[[Request], Response]:
        def answer(request: Request) -> Response:
            with self.verifier.paused():
                try:
                    return page(request.query_params)
                except RefoldError as error:
                    status = 400 if isinstance(error, InvalidInput) else 500
                    status = 404 if isinstance(error, NotFound) else status
                    return self._page("problem", status, code=status, problem=describe(error))

        return answer

    def _page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        return HTMLResponse(render(template, **values, site=self), status)

    def _named(self, name: str) -> RunId:
        # An erased run is in no index, so a whole id is taken as it is.
        with suppress(ValueError):
            if str(run_id := RunId(name)) == name:
                return run_id
        return self._find(self._log, name.strip())

    def _runs(self, query: QueryParams) -> Response:
        filters = _parsed(query, listing.Filters)
        return self._page("runs", **listing.runs_page(self._log, filters, query.get("after")))

    def _pending(self, query: QueryParams) -> Response:
        place = _parsed(query, listing.Place)
        return self._page("pending", **listing.pending_page(self._log, place))

    def _run(self, query: QueryParams) -> Response:
        run_id = self._named(query.get("id", ""))
        template, values = run_page(self._log, run_id, _parsed(query, Wanted), self._keys)
        return self._page(template, **values)

    def _compare(self, query: QueryParams) -> Response:
        names = [name for name in query.getlist("run") if name]
        if len(names) > 2:
            raise InvalidInput(f"choose two runs to compare, not {len(names)}")
        if len(names) < 2:
            return self._page("compare", names=names, runs=())
        a, b = map(self._named, names)
        values = listing.comparison_page(self._log, a, b, _parsed(query, Wanted).page or 1)
        return self._page("compare", names=names, **values)

    def _request(self, query: QueryParams) -> Response:
        run = read_run(self._log, self._named(query.get("id", "")))
        request = self._log.request(run.id, _parsed(query, Wanted).step)
        return Response(pretty(request), media_type="application/json")

    def _record(self, query: QueryParams) -> Response:
        run = read_run(self._log, self._named(query.get("id", "")))
        return Response(pretty(self._log.record(run.id)), media_type="application/json")

    def _nothing(self, query: QueryParams) -> Response:
        raise NotFound("the viewer has no such page")
