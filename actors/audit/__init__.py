"""Audit: replaying, comparing, proving, erasing and restoring what a log holds."""
