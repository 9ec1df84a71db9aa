"""A log's URL as libpq's settings. No error here quotes the URL, which may hold a password."""

import os
import re
from contextlib import suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict

from refold.store.interface import StoreError

LEASE_SECONDS = 10.0
"""For how long an owner may go unheard before it loses its streams."""

_DEFAULTS = {
    "fallback_application_name": "refold",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}


def parse(url: str) -> tuple[dict[str, str], float]:
    """libpq's settings, and the lease."""
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option]
    leases = [option.removeprefix("lease=") for option in options if option.startswith("lease=")]
    others = [option for option in options if not option.startswith("lease=")]
    try:
        lease = float(leases[-1]) if leases else LEASE_SECONDS
    except ValueError:
        lease = 0.0
    if not 0.1 <= lease <= 3600:
        raise StoreError("the lease in the log's URL must be from 0.1 to 3600 seconds")
    # With a stray "@" or "/", libpq would take a part of the password for the host, and print it.
    if "@" not in re.sub(r"^\w+://[^@/?]*@", "", url):
        if (settings := _settings(f"{address}?{'&'.join(others)}")) is not None:
            timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or "10"}
            return _DEFAULTS | timeout | settings, lease
        for option in others:
            name = option.partition("=")[0]
            if "password" in name:  # what follows may be the rest of it, after a stray "&"
                break
            if name.isidentifier() and _settings(f"postgresql://?{option}") is None:
                raise StoreError(f"the option {name!r} in the log's URL is unknown or malformed")
    raise StoreError(
        "the log's URL is not a valid PostgreSQL URL: check the names of its options, and"
        " percent-encode any of @ / ? % in its user name and password"
    )


def _settings(url: str) -> dict[str, str] | None:
    with suppress(psycopg.Error, ValueError):
        return {key: str(value) for key, value in conninfo_to_dict(url).items()}
    return None
