"""What a `Log` reads through. refold's own modules get it from `log.reader_of`."""

from uuid import UUID

from refold.events.errors import InvalidInput, NotFound
from refold.events.ids import RunId
from refold.projections.arguments import check_count
from refold.projections.loading import Given, Loader, Timeline, fold_run, is_erased, timeline_of
from refold.projections.results import read_summary
from refold.projections.state import RunState, RunSummary
from refold.projections.trace import Trace, trace_of

RunName = UUID | str


def up_to(timeline: Timeline, position: int) -> Timeline:
    return [entry for entry in timeline if entry[0].position <= position]


class Reader:
    """Its methods keep to the account. `store` and `loader` reach the whole log."""

    def __init__(self, loader: Loader, account: str | None) -> None:
        self.loader, self.store, self.account = loader, loader.store, account

    def need_whole_log(self, action: str) -> None:
        if self.account is not None:
            raise InvalidInput(f"{action} covers all accounts, so it needs the whole log")

    def id_of(self, name: RunName) -> RunId:
        return RunId.of(name, self.account)

    def was_erased(self, stream: bytes) -> bool:
        """Erasure leaves no account's name, so only a reader of the whole log learns of it."""
        return self.account is None and is_erased(self.store, stream)

    def summary(self, name: RunName) -> RunSummary:
        return read_summary(self.store, self.id_of(name), self.account)

    def timeline(self, name: RunName, at: int | None = None) -> tuple[RunId, Timeline]:
        check_count("at", at)
        run_id = self.id_of(name)
        if self.account is not None:
            self.summary(run_id)
        timeline = timeline_of(self.store.read(run_id.bytes))
        if not timeline or timeline[0][1][0].tag != "run_started":
            raise NotFound(f"there is no run {run_id}")
        if at is not None:
            if at < timeline[0][0].position:
                raise NotFound(f"run {run_id} starts at position {timeline[0][0].position}")
            timeline = up_to(timeline, at)
        return run_id, timeline

    def trace(self, name: RunName) -> Trace:
        return trace_of(*self.timeline(name), Given(self.loader))

    def state(self, name: RunName, at: int | None = None) -> RunState:
        return fold_run(*self.timeline(name, at), self.loader)

    def own_state(self, name: RunName) -> RunState:
        """Without what the run inherits from its thread, which is much quicker to fold."""
        return fold_run(*self.timeline(name), Given(self.loader))
