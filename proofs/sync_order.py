"""strace shows that the sync precedes each effect.

Runs go one at a time. Each effect looks in the log for the event that causes it, and then writes a
line. The trace must show, by that write, a new commit and no write to the log that is not synced.
LMDB commits by syncing its pages and then writing a root through a descriptor with O_DSYNC.
"""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from proofs import checks
from proofs.world import Ledger, unfinished
from refold import Agent, Delivery, Request, Runtime, Stop, ToolContext, sender, tool
from refold.testing import Call, FunctionModel, Reply

CLASSES = ("read", "idempotent", "once")
EFFECTS_EACH = 2 * len(CLASSES) + 1
TRACED = "openat,write,writev,pwrite64,pwritev,pwritev2,fsync,fdatasync"
_OPEN = re.compile(r"openat\(.*, (O_[A-Z_|]+).* = (\d+)<.*/data\.mdb>")
_CALL = re.compile(r"(\w+)\((\d+)<[^>]*/(data\.mdb|effects)>")


def play(folder: str, runs: int) -> None:
    ledger, sent = Ledger(Path(folder)), threading.Semaphore(0)

    def effect(name: str, caused: bool) -> None:
        ledger.add("effects", 0, f"{name} {'caused' if caused else 'uncaused'}")

    def recorded(run_id: object, tag: str, step: int) -> bool:
        return any(e.event.tag == tag and e.event.step == step for e in rt.log.events(run_id))

    def answer(request: Request) -> Reply:
        effect("model", recorded(request.run_id, "step_started", request.iteration))
        return Reply(calls=[Call(CLASSES[request.iteration])])

    def act(ctx: ToolContext) -> str:
        effect("tool", recorded(ctx.run_id, "tool_started", ctx.iteration))
        if CLASSES[ctx.iteration] == "once":
            ctx.enqueue("email", "Paid.")
        return "Done."

    @sender("email")
    def email(message: Delivery) -> None:
        effect("send", bool(rt.log.outbox(status="dispatching")))
        sent.release()

    tools = [tool(act, name=name, effect=name) for name in CLASSES]
    # The run ends in the commit that queues its message, so the send has the log to itself.
    agent = Agent("traced", FunctionModel(answer), tools=tools, stop=Stop(on_tool=("once",)))
    with Runtime(Path(folder, "log"), [agent], senders=[email]) as rt:
        for _ in range(runs):
            rt.run(agent, "Go.")
            if not sent.acquire(timeout=60):
                raise RuntimeError("the message was not sent")
            while unfinished(rt):
                time.sleep(0.001)


def disorder(trace: Iterable[str], expected: int) -> Iterator[str]:
    synchronous: dict[str, bool] = {}
    unsynced, commits, effects = False, 0, 0
    for line in trace:
        if opened := _OPEN.search(line):
            synchronous[opened[2]] = "SYNC" in opened[1]
        elif call := _CALL.search(line):
            name, descriptor, file = call.groups()
            if file == "effects":
                if unsynced or not commits or "uncaused" in line:
                    yield f"P1: effect {effects} came before its cause was synced: {line.strip()}"
                commits, effects = 0, effects + 1
            elif name in ("fsync", "fdatasync"):
                unsynced = False
            elif not synchronous.get(descriptor):
                unsynced = True
            elif not unsynced:
                commits += 1
    print(f"{effects:,} effects were traced")
    if effects != expected:
        yield f"the trace shows {effects} effects, not {expected}"


def prove(folder: Path, runs: int, prelude: str = "") -> Iterator[str]:
    """`prelude` is Python that the traced process runs first."""
    trace = folder / "trace"
    program = f"{prelude}\nfrom proofs.sync_order import play\nplay({str(folder)!r}, {runs})"
    # With -z a call is written down as it returns, so a sync counts only when it is complete.
    strace = ["strace", "-f", "-y", "-z", "-e", f"trace={TRACED}", "-o", trace]
    subprocess.run(
        [*strace, sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True
    )
    with trace.open() as lines:
        yield from disorder(lines, runs * EFFECTS_EACH)


if __name__ == "__main__":
    checks.main(prove, __doc__, "runs", 200)
