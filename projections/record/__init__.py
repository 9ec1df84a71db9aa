"""The replay record: one value that explains a run to an auditor. It is a pure fold."""

from refold.projections.record.replay_record import ReplayRecord, record_of

__all__ = ["ReplayRecord", "record_of"]
