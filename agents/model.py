"""What the runtime needs of a model."""

from collections.abc import AsyncGenerator
from typing import Protocol, runtime_checkable

from refold.events.errors import RefoldError
from refold.events.requests import Completion, Delta, Request


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str:
        """`provider:model`. It is recorded, and prices are looked up by it."""

    def stream(self, request: Request) -> AsyncGenerator[Delta | Completion, None]:
        """Make one attempt: yield any deltas, then one `Completion`, or raise `ModelError`.

        The runtime retries and records each attempt, so a model never retries by itself.
        """


class ModelError(RefoldError):
    """One attempt failed. The message is recorded, so it must hold no credential."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "error",
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.passing = passing
        """Whether the same request may succeed later."""
        self.retry_after = retry_after
        """The seconds that the provider asked us to wait."""
