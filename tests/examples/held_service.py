"""The example service, with workers that name themselves and a model that pauses in mid-reply."""

import asyncio
import os
from pathlib import Path

import service

from refold import TextDelta

whole = service.model.stream


async def haltingly(request):
    async for item in whole(request):
        if isinstance(item, TextDelta):
            yield TextDelta(item.delta[:6])
            while Path("hold").exists():
                await asyncio.sleep(0.01)
            item = TextDelta(item.delta[6:])
        yield item


service.model.stream = haltingly
app = service.app


@app.get("/worker")
async def worker():
    return os.getpid()
