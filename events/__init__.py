"""Ids, messages, event types and their codec. No I/O."""
