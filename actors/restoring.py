"""Opening a backup. The original may have gone on, so all that was unfinished is told so.

Every runtime does this before it drives anything, until one of them has noted that it is done.
"""

from collections.abc import Iterator
from itertools import islice

from refold.actors.journal import Journal
from refold.actors.services import Services
from refold.events import codec
from refold.events.errors import RefoldError
from refold.events.ids import RunId, derive
from refold.events.run import LogRestored
from refold.projections.index import changed_rows
from refold.projections.loading import timeline_of
from refold.projections.log import Log
from refold.projections.outbox import DeliveryStatus, delivery_rows, fold_deliveries, fold_delivery
from refold.store.interface import ANY, Append, Claim, Refusal

AT_ONCE = 256
UNSETTLED: tuple[DeliveryStatus, ...] = ("pending", "dispatching", "outcome_unknown")


def note_restore(services: Services) -> None:
    """Blocks."""
    store = services.store
    if (size := store.restored_at()) is None or store.head(done := derive("restore", size).bytes):
        return
    event, again = LogRestored(size), True
    while again:
        again, warnings = False, _warnings(services, event)
        while batches := [[append] for append in islice(warnings, AT_ONCE)]:
            again |= any(isinstance(outcome, Refusal) for outcome in store.commit(batches))
    store.commit([[Append(done, 0, services.now(), codec.encode([event]))]])


def _warnings(services: Services, event: LogRestored) -> Iterator[Append]:
    log, body = Log(services.loader), codec.encode([event])

    def unwarned(stream: bytes) -> bool:
        records = services.store.read(stream)
        since = (record for record in records if record.position > event.size)
        return records[0].position <= event.size and all(record.body != body for record in since)

    unfinished = [run.run_id for run in (*log.runs(status="running"), *log.runs(status="waiting"))]
    # A run may have ended with a call in doubt. The id of a delivery's item has dots.
    doubted = [i.run_id for i in log.pending() if i.kind == "unknown_outcome" and "." not in i.id]
    for run_id in dict.fromkeys(unfinished + doubted):
        if unwarned(run_id.bytes):
            yield _warn_run(services, run_id, event)
    for delivery in [row for status in UNSETTLED for row in log.outbox(status=status)]:
        if unwarned(stream := delivery.outbox_id.bytes):
            records, now = services.store.read(stream), services.now()
            before = fold_deliveries(timeline_of(records))
            after = fold_delivery(before, event, now)
            rows = changed_rows(delivery_rows(before), delivery_rows(after))
            yield Append(stream, len(records), now, body, rows, wake=after.wake)


def _warn_run(services: Services, run_id: RunId, event: LogRestored) -> Append:
    try:
        journal = Journal.load(services, run_id)
    except RefoldError:
        journal = None
    if journal is None:  # it cannot go on now, but a later release may be able to read it
        return Append(run_id.bytes, ANY, services.now(), codec.encode([event]))
    journal.submit(event)
    return journal.append(Claim.GUEST)
