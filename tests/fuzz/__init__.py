"""Fuzzers for the parsers that refold has of its own. See `docs/testing.md`."""
