"""A support desk over HTTP: streamed replies, reconnection and approvals, for many accounts.

    uvicorn service:app --app-dir examples --workers 2

The workers share nothing but the log, so any of them can take any request.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent

from refold import (
    Agent,
    AlreadyDecided,
    Chunk,
    InvalidInput,
    NotFound,
    RunHandle,
    Runtime,
    TextDelta,
    ToolContext,
    tool,
)
from refold.events.run import StepRetried, ToolStarted
from refold.testing import Call, Reply, ScriptedModel


@tool(approval=True)
def refund(ctx: ToolContext, order: str, cents: int) -> str:
    """Refund an order."""
    return f"Refunded {cents} cents of {ctx.account}'s order {order}."


# Put a real model here, such as "openai:MODEL".
model = ScriptedModel(
    [
        Reply("I will ask for a refund.", calls=[Call("refund", {"order": "A7", "cents": 1200})]),
        Reply("That is settled."),
    ]
)
support = Agent("support", model, prompt="Help with orders.", tools=[refund])
rt = Runtime(os.environ.get("REFOLD_LOG", "service.log"), agents=[support])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with rt:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(InvalidInput)
@app.exception_handler(NotFound)
@app.exception_handler(AlreadyDecided)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = 404 if isinstance(error, NotFound) else 400 if isinstance(error, InvalidInput) else 409
    return JSONResponse({"detail": str(error)}, status)


class User(NamedTuple):
    name: str
    account: str
    may_approve: bool = False


# Put your own authentication here. The account must come from it, never from the request.
USERS = {
    "acme-customer": User("customer", "acme"),
    "acme-manager": User("manager", "acme", may_approve=True),
    "globex-manager": User("manager", "globex", may_approve=True),
}


async def authenticate(
    token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> User:
    if token.credentials not in USERS:
        raise HTTPException(401)
    return USERS[token.credentials]


Caller = Annotated[User, Depends(authenticate)]
Stream = tuple[RunHandle, AsyncIterator[Chunk]]


# Dependencies run before the response starts, so what they refuse gets a proper status.


async def started(
    run_id: str,
    user: Caller,
    text: Annotated[str, Body()],
    thread: Annotated[str | None, Body()] = None,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Stream:
    run = await rt.astart(support, text, run_id=run_id, thread=thread, account=user.account)
    return run, run.astream(after=last_event_id)


async def found(
    run_id: str, user: Caller, last_event_id: Annotated[str | None, Header()] = None
) -> Stream:
    run = await rt.aget(run_id, account=user.account)
    return run, run.astream(after=last_event_id)


async def events(run: RunHandle, chunks: AsyncIterator[Chunk]) -> AsyncIterator[ServerSentEvent]:
    async for chunk in chunks:
        match chunk.event:
            case TextDelta(text):
                yield ServerSentEvent(event="text", data=text, id=chunk.position)
            case StepRetried():  # the model starts this reply again
                yield ServerSentEvent(event="discard", data="", id=chunk.position)
            case ToolStarted():
                yield ServerSentEvent(event="working", data="", id=chunk.position)
    result = await run
    yield ServerSentEvent(event="end", data={"status": result.status, "output": result.output})


@app.put("/runs/{run_id}", response_class=EventSourceResponse)
async def ask(stream: Annotated[Stream, Depends(started)]) -> AsyncIterator[ServerSentEvent]:
    """The client names the run, so sending this again joins it and starts nothing."""
    async for event in events(*stream):
        yield event


@app.get("/runs/{run_id}", response_class=EventSourceResponse)
async def follow(stream: Annotated[Stream, Depends(found)]) -> AsyncIterator[ServerSentEvent]:
    async for event in events(*stream):
        yield event


@app.get("/pending")
async def pending(user: Caller) -> Any:
    return msgspec.to_builtins(await rt.log.for_account(user.account).apending(limit=100))


@app.post("/pending/{item_id}", status_code=204)
async def decide(item_id: str, user: Caller, approve: Annotated[bool, Body(embed=True)]) -> None:
    if not user.may_approve:
        raise HTTPException(403)
    decision = rt.aapprove if approve else rt.areject
    await decision(item_id, by=user.name, account=user.account)
