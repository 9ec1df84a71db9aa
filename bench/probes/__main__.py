"""`python -m bench.probes MODULE.FUNCTION ARGUMENTS`, with JSON in and JSON out."""

import asyncio
import inspect
import json
import sys
from importlib import import_module

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    found = getattr(import_module(f"bench.probes.{module}"), function)(**json.loads(sys.argv[2]))
    print(json.dumps(asyncio.run(found) if inspect.iscoroutine(found) else found))
