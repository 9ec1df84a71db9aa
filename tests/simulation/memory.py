"""A log in memory. What a commit changes is worked out by the real `Plan`."""

from bisect import bisect_left, insort

from msgspec.structs import replace

from refold.store.interface import Held, Link, StoreError
from refold.store.plan import Plan


class Disk:
    """What outlives the processes."""

    def __init__(self):
        self.records, self.positions, self.heads = [], {}, {}
        self.rows, self.keys = {}, []
        self.owners = {}
        """The queues of each owner that counts as alive."""
        self.version = 0
        self.replaced = {}
        """The heads that the last commit changed, as they were before it."""

    def write(self, plan):
        self.version += 1
        for record in plan.records:
            self.positions.setdefault(record.stream, []).append(len(self.records))
            self.records.append(record)
        self.replaced = {stream: self.heads.get(stream) for stream in plan.heads}
        self.heads.update(plan.heads)
        for key, value in plan.rows.items():
            if value is not None:
                if key not in self.rows:
                    insort(self.keys, key)
                self.rows[key] = value
            elif self.rows.pop(key, None) is not None:
                self.keys.remove(key)

    def blank(self, stream):
        for index in self.positions.get(stream, ()):
            self.records[index] = replace(self.records[index], body=b"", salt=b"")

    def end(self, owner):
        self.version += 1
        self.owners.pop(owner, None)
        for stream, head in self.heads.items():
            if head.owner == owner:
                self.heads[stream] = replace(head, owner=0, poked=False)

    def wakes(self, queues):
        return [
            (head.wake[1], head.wake[0], head.stream)
            for head in self.heads.values()
            if head.wake and not head.owner and head.wake[0] in queues
        ]


class MemoryStore:
    """One handle. `before_read` and `after_commit` are where faults and checks come in."""

    def __init__(
        self, disk, owner=0, before_read=lambda kind: None, after_commit=lambda plan: None
    ):
        self.disk, self.owner, self.closed = disk, owner, False
        self._before_read, self._after_commit = before_read, after_commit
        self._queues, self._held = set(), set()
        self.reconnect()

    def reconnect(self):
        self.disk.version += 1
        self.disk.owners[self.owner] = self._queues

    def _use(self, kind="read"):
        self._before_read(kind)
        if self.closed:
            raise StoreError("the log is closed")
        return self.disk

    def _plan(self):
        if self.closed:
            raise StoreError("the log is closed")
        disk = self.disk
        plan = Plan(len(disk.records), disk.heads, self.owner, disk.owners.__contains__)
        plan.lost = {stream for stream in self._held if disk.heads[stream].owner != self.owner}
        return plan

    def commit(self, batches):
        plan = self._plan()
        results = plan.add(batches)
        self._held -= {result.stream for result in results if isinstance(result, Held)}
        for head in plan.heads.values():
            if head.owner == self.owner != 0:
                self._held.add(head.stream)
            elif head.stream not in plan.lost:
                self._held.discard(head.stream)
        self.disk.write(plan)
        self._after_commit(plan)
        return results

    def erase(self, streams, time, rows=None, batch=()):
        self._use()
        plan = self._plan()
        doomed = plan.erase(streams, time, rows, batch)
        self.disk.write(plan)
        for head in doomed:
            self.disk.blank(head.stream)
        self._after_commit(plan)
        return plan.size

    def size(self):
        return len(self._use().records)

    def head(self, stream):
        return len(self._use().positions.get(stream, ()))

    def read(self, stream, after=0):
        disk = self._use()
        return [disk.records[index] for index in disk.positions.get(stream, ())[after:]]

    def scan(self, after, limit):
        return self._use("scan").records[after : after + limit]

    def links(self, positions):
        records = (self.disk.records[position - 1] for position in positions)
        return {r.position: Link(r.position, r.stream, r.seq, r.hash) for r in records}

    def heads(self, after, limit):
        heads = self._use().heads
        return [heads[stream] for stream in sorted(heads) if stream > after][:limit]

    def row(self, key):
        return self._use().rows.get(key)

    def rows(self, start, stop, limit, *, reverse=False):
        disk = self._use()
        keys = disk.keys[bisect_left(disk.keys, start) : bisect_left(disk.keys, stop)]
        return [(key, disk.rows[key]) for key in keys[:: -1 if reverse else 1][:limit]]

    def serve(self, queue):
        self._queues.add(queue)

    def served(self, queue):
        return any(queue in queues for queues in self._use().owners.values())

    def queues(self):
        return sorted({h.wake[0] for h in self._use().heads.values() if h.wake and not h.owner})

    def due(self, queues, now, limit):
        wakes = sorted(self._use().wakes(queues))
        return [(queue, stream) for time, queue, stream in wakes[:limit] if time <= now]

    def poked(self):
        return [h.stream for h in self._use().heads.values() if h.poked and h.owner == self.owner]

    def restored_at(self):
        return None

    def close(self):
        self.closed = True
        self.disk.end(self.owner)
