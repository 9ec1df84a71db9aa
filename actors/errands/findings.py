"""What an errand comes back with."""

from collections.abc import Sequence

from refold.events.run import Input
from refold.store.interface import Append

Findings = Sequence[Input | Append]
"""Inputs for the run, and appends to other streams that must commit with them."""
