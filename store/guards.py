"""What every back end refuses, in the same words."""

from collections.abc import Sequence

from refold.store.interface import FORMAT_VERSION, Record, StoreError


def check_version(version: int, location: str) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the log at {location} has format {version}, and this refold reads up to"
            f" format {FORMAT_VERSION}: upgrade refold"
        )


def check_finished(copying: bool, location: str) -> None:
    if copying:
        raise StoreError(f"the log at {location} is an unfinished copy: copy again to finish it")


def check_target(size: int, copying: bool, location: str) -> None:
    if size and not copying:
        raise StoreError(f"there is already a log at {location}")


def check_continues(size: int, records: Sequence[Record]) -> None:
    if records[0].position != size + 1:
        raise StoreError("another copy is writing to the same target")


def check_usable(location: object, *, inherited: bool, closed: bool) -> None:
    if inherited:
        raise StoreError(
            f"the log at {location} was opened before this process forked:"
            " open it again in the child"
        )
    if closed:
        raise StoreError(f"the log at {location} is closed")
