"""Changing JSON as JSON. Its parsers are in C, out of a fuzzer's sight, so changes to bytes alone
would seldom get past them to the code that is ours."""

import json

ODD = (
    *(None, True, False, 0, 1, -1, 2**31, 2**63, -(2**63), 10**30, 0.5, 1e308, float("inf")),
    *("", " ", "\0", "\ud800", "{", "null", "0", "a" * 300, [], {}, [[]], [{}], [None], {"": {}}),
)


def _places(value):
    """Every container in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _lines(data):
    return [json.loads(line) for line in data.split(b"\n") if line.strip()]


class Mutator:
    """Moves keys and values about, within an input and from the others of its corpus."""

    def __init__(self, corpus):
        self._by_key, self._pairs = {}, []
        for data in corpus:
            try:
                places = list(_places(_lines(data)))
            except ValueError:
                continue
            for parent, key in places:
                text = json.dumps(parent[key])
                self._by_key.setdefault(key if isinstance(key, str) else None, []).append(text)
                if isinstance(key, str):
                    self._pairs.append((key, text))

    def __call__(self, data, random):
        """Other JSON Lines, or None if these are none."""
        try:
            values = _lines(data)
            for _ in range(random.choice((1, 1, 2, 4))):
                self._change(*random.choice(list(_places(values))), random)
        except (ValueError, IndexError, RecursionError):
            return None
        return "\n".join(map(json.dumps, values)).encode()

    def _change(self, parent, key, random):
        kin = self._by_key.get(key if isinstance(key, str) else None, ["null"])
        match random.randrange(5):
            case 0:
                del parent[key]
            case 1:
                parent[key] = json.loads(json.dumps(random.choice(ODD)))
            case 2:
                parent[key] = json.loads(random.choice(kin))
            case _ if isinstance(parent, dict):
                name, text = random.choice(self._pairs)
                parent[name] = json.loads(text)
            case 3:
                parent.insert(key, json.loads(json.dumps(random.choice(parent))))
            case _:
                parent.insert(random.randrange(len(parent)), parent.pop(key))


def change_bytes(data, random):
    at = random.randrange(len(data) or 1)
    return data[:at] + random.randbytes(random.randrange(3)) + data[at + random.randrange(3) :]
