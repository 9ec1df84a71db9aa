"""Every decision about a run. Nothing here has a clock, randomness, I/O or user code.

    input ──▶ accept ──▶ fold ──▶ plan ──▶ a decision ──▶ fold ──▶ plan ──▶ …

`accept` says what becomes of something that arrives from outside. `plan` names the one thing that
comes next: an event, an errand that needs user code or another stream and comes back as inputs, or
nothing until the next input. Live running, recovery and replay differ only in where inputs come
from.
"""

from refold.actors.decisions.accepting import accept
from refold.actors.decisions.planning import Errand, next_alarm, plan

__all__ = ["Errand", "accept", "next_alarm", "plan"]
