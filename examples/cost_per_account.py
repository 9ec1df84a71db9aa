"""What each account has spent, by day and agent: a projection, and reading it.

    python examples/cost_per_account.py [LOG]

It needs no key: the model is scripted. After a change of the rates, raise the version: the next
runtime to open the log bills all of history again, and switches over when it is done.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from refold import Agent, Price, Runtime, Usage, open_log
from refold.testing import Reply, ScriptedModel
from refold.views import ModelReplied, Origin, Rows, View, projection

RATES = {"support": Price(input=3, output=15), "triage": Price(input=1, output=5)}


@dataclass
class Spend:
    replies: int = 0
    tokens: int = 0
    cost: float = 0.0


@projection("cost", version=1, events=[ModelReplied], value=Spend)
def cost(view: Rows[Spend], event: ModelReplied, at: Origin) -> None:
    if event.usage is not None:
        spend = view.setdefault(f"{at.time:%Y-%m-%d}/{at.agent}", Spend())
        spend.replies += 1
        spend.tokens += event.usage.total_tokens
        spend.cost += RATES[at.agent].of(event.usage)


support = Agent("support", ScriptedModel([Reply("It ships today.", usage=Usage(2000, 400))]))
triage = Agent("triage", ScriptedModel([Reply("shipping", usage=Usage(500, 100))]))


def serve(log: Path | str) -> None:
    with Runtime(log, agents=[support, triage], projections=[cost]) as rt:
        for account in ("acme", "acme", "globex"):
            rt.run(triage, "Where is my order?", account=account)
            rt.run(support, "Where is my order?", account=account)


def invoice(log: Path | str, account: str, month: str = "") -> float:
    """Needs no runtime, and can see no other account."""
    with open_log(log, account=account) as reader:
        return sum(row.value.cost for row in View(reader, cost).scan(month))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        location = sys.argv[1] if sys.argv[1:] else f"{folder}/agent.log"
        serve(location)
        with open_log(location) as whole:
            for row in View(whole, cost).scan():
                print(f"{row.account:8}{row.key:20}{row.value.tokens:6} tokens")
        print(f"acme owes ${invoice(location, 'acme'):.3f}")
