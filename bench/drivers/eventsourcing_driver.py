"""eventsourcing, SQLite file: one aggregate per run, saved after each reply and each result."""

from common import Bench  # isort: skip

from uuid import NAMESPACE_URL, UUID, uuid5

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

bench = Bench("eventsourcing")


class Run(Aggregate):
    def __init__(self, prompt: str) -> None:
        self.history: list[tuple[str, str, str | None]] = [("user", prompt, None)]

    @staticmethod
    def create_id(prompt: str) -> UUID:
        return uuid5(NAMESPACE_URL, prompt)

    @event("ModelReplied")
    def replied(self, text: str, key: str | None) -> None:
        self.history.append(("assistant", text, key))

    @event("ToolReturned")
    def returned(self, key: str, result: str) -> None:
        self.history.append(("tool", result, key))


app: Application[UUID] = Application(
    env={
        "PERSISTENCE_MODULE": "eventsourcing.sqlite",
        "SQLITE_DBNAME": str(bench.dir / "db.sqlite"),
        "SQLITE_LOCK_TIMEOUT": "60",
    }
)


def agent(prompt: str) -> str:
    run = Run(prompt)
    app.save(run)
    while True:
        reply = bench.reply(run.history[0][1], len(run.history) // 2)
        run.replied(reply.text, reply.key)
        app.save(run)
        if reply.key is None:
            return reply.text
        run.returned(reply.key, bench.results[reply.key])
        app.save(run)


def tool_results(prompt: str) -> list[str]:
    run: Run = app.repository.get(Run.create_id(prompt))
    return [text for role, text, _ in run.history if role == "tool"]


bench.time(agent)
bench.audit(tool_results)
app.close()
bench.report()
