import time

from refold.store.interface import ANY, Append, Claim, Refusal

NEVER = 2**62


def stream(number):
    return number.to_bytes(16)


A, B, C = stream(1), stream(2), stream(3)


def guest(name, expected=ANY, body=b"[1]", rows=None, wake=None):
    return Append(name, expected, 7, body, rows, Claim.GUEST, wake)


def hold(name, expected=ANY, body=b"[1]", rows=None, wake=("q", 0)):
    return Append(name, expected, 7, body, rows, Claim.HOLD, wake)


def release(name, expected=ANY, body=b"[1]", rows=None, wake=None):
    return Append(name, expected, 7, body, rows, Claim.RELEASE, wake)


def put(store, *batch):
    (result,) = store.commit([batch])
    if isinstance(result, Refusal):
        raise result
    return result


def bodies(records):
    return [record.body for record in records]


def everything(store):
    records = []
    while page := store.scan(len(records), 1000):
        records += page
    return records


def until(condition):
    """For what another process or a server does in its own time."""
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def files_holding(path, text):
    """Reads no lock file, since closing one would drop this process's locks."""
    files = [file for file in path.rglob("*") if file.is_file() and file.stat().st_size]
    return [file.name for file in files if file.name != "lock.mdb" and text in file.read_bytes()]
