"""What a seed chooses before anything happens.

Each has only a few kinds of tools and faults, so that the rare pairs among them meet often.
"""

from msgspec import Struct

from tests.simulation.cast import CALLS

RATES = {
    "crash before a commit": 0.04,
    "crash after a commit": 0.06,
    "failed commit": 0.1,
    "uncertain commit": 0.1,
    "failed read": 0.01,
    "failed scan": 0.2,
    "provider error": 0.3,
    "tool error": 0.2,
    "lost answer": 0.3,
    "hook error": 0.1,
    "slow call": 0.25,
}
"""The usual chance of each fault, wherever it can strike, in a simulation that has it."""
MISHAPS = ("crash", "close", "freeze", "cut_off", "fill_disk")
REQUESTS = ("start", "start", "cancel", "send", "fork", "erase")
MENU = (*CALLS, "refund", "refund", "wire", "post")
STOPS = (None, None, None, ("seconds", 0.02), ("seconds", 0.5), ("tokens", 35))


class Setting(Struct, frozen=True, kw_only=True):
    menu: list[str]
    """The tools that the model calls."""
    calls: list[int]
    """How many of them a reply may call."""
    traits: tuple
    """The arguments of `cast.agent`."""
    rates: dict[str, float]
    agenda: list[str]
    """Requests and mishaps, in their order."""
    pace: float
    """The chance that a commit sets off the next thing on the agenda."""
    processes: list[bool]
    """Whether each has the agents' code."""
    max_active: int
    skew: float
    """How many seconds the processes' clocks may be apart."""
    preemption: float
    """The chance that a thread is set aside before a read."""
    threads: list[str | None]
    account: str | None
    hesitation: float
    """How many seconds people may take to decide."""


def draw_setting(random):
    choice = random.choice
    faults = random.sample(list(RATES), random.randrange(6))
    agenda = random.sample(REQUESTS, random.randrange(5))
    agenda += random.choices(MISHAPS, k=random.randrange(3))
    random.shuffle(agenda)
    compaction = choice((None, None, None, "truncate", "summarize"))
    return Setting(
        menu=random.choices(MENU, k=choice((1, 2, 2, 3))),
        calls=choice(([1], [1, 2, 3], [1, 2, 3], [3])),
        traits=(random.random() < 0.25, compaction, choice(STOPS), random.random() < 0.1),
        rates={name: RATES[name] * choice((1, 1, 3)) for name in faults},
        agenda=["start", *["start"] * choice((0, 0, 1, 2)), *agenda],
        pace=choice((0.15, 0.4, 0.9)),
        processes=[True, *choice(([], [True], [True], [False], [True, False]))],
        max_active=choice((1, 2, 100, 100, 100)),
        skew=choice((0, 0, 0, 0.02)),
        preemption=choice((0.05, 0.05, 0.3)),
        threads=choice(([None], ["t"], ["t", "t", "u", None])),
        account=choice((None, "acme")),
        hesitation=choice((0, 0.05, 2, 10)),
    )
