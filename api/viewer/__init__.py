"""The viewer: read-only pages of a log, served on loopback or written as one file."""
