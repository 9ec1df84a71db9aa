"""Answers for the loopback server that refuse what the real providers are known to refuse.

`Picky(Turn(...), ...)` speaks all three APIs. It signs its thinking over everything before it, as
newer Claude models do, and keeps each reason for a refusal in `refused`.
"""

import hashlib
import json
import re
from dataclasses import dataclass

from tests.providers.server import chunk, fragment, refusal, sse


@dataclass
class Turn:
    text: str = ""
    calls: tuple = ()
    """(name, arguments) pairs."""
    thoughts: tuple = ()
    """The text of each block of thinking. `None` is a redacted one."""
    cut_at: str | None = None
    """The stream just ends, before the first event that holds this text."""
    capped: bool = False


class Refused(Exception):
    pass


def need(condition, reason):
    if not condition:
        raise Refused(reason)


def sign(*facts):
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


class Picky:
    def __init__(self, *turns):
        self.turns = list(turns)
        self.refused = []
        self.answered = 0

    def __call__(self, asked):
        api = asked.path.rpartition("/")[2]
        check, events = {
            "completions": (check_chat, chat_events),
            "responses": (check_responses, responses_events),
            "messages": (check_messages, messages_events),
        }[api]
        try:
            check(asked.body)
        except Refused as reason:
            self.refused.append(str(reason))
            return refusal(400, str(reason), type="invalid_request_error")
        turn = self.turns[min(self.answered, len(self.turns) - 1)]
        self.answered += 1
        frames = [sse(event) for event in events(turn, asked.body, self.answered)]
        ends = [
            n for n, frame in enumerate(frames) if turn.cut_at and turn.cut_at in frame.decode()
        ]
        return b"".join(frames[: ends[0]] if ends else frames)


def check_call(call_id, name, arguments, seen, legal):
    need(re.fullmatch(legal, call_id), f"the id {call_id!r} is not legal")
    need(call_id not in seen, "call ids must be unique")
    seen.add(call_id)
    need(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), f"the name {name!r} is not legal")
    try:
        need(isinstance(json.loads(arguments), dict), "arguments must be an object")
    except ValueError:
        raise Refused("arguments must be JSON") from None


def check_tool_settings(body):
    settings = body.keys() & {"tool_choice", "parallel_tool_calls"}
    need(body.get("tools") or not (settings or "tools" in body), "tool settings need tools")


def check_chat(body):
    check_tool_settings(body)
    need(body["messages"], "messages must not be empty")
    seen, awaited = set(), []
    for n, message in enumerate(body["messages"]):
        role, content = message["role"], message["content"]
        known = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content"}
        need(message.keys() <= known, f"unknown keys in {message}")
        need(role != "system" or n == 0, "a system message must come first")
        if role == "tool":
            need(message["tool_call_id"] in awaited, "a result must follow its call")
            need(isinstance(content, str), "a tool message takes only text")
            awaited.remove(message["tool_call_id"])
            continue
        need(not awaited, "each call needs a result directly after it")
        need(role != "assistant" or content or message.get("tool_calls"), "an empty reply")
        need(message.get("reasoning_content", "chat:").startswith("chat:"), "foreign reasoning")
        for call in message.get("tool_calls", ()):
            check_call(call["id"], *call["function"].values(), seen, ".{1,40}")
            awaited.append(call["id"])
            if extra := call.get("extra_content"):
                need(extra == {"google": {"thought_signature": sign("call")}}, "bad signature")
    need(not awaited, "each call needs a result")


def chat_events(turn, body, number):
    for thought in turn.thoughts:
        yield chunk(reasoning_content=f"chat:{thought}")
    yield chunk(content=turn.text)
    for n, (name, arguments) in enumerate(turn.calls):
        call_id = f"functions.{name[:9]}:{number}.{n}"
        signed = {"extra_content": {"google": {"thought_signature": sign("call")}}}
        yield fragment("", name, index=n, id=call_id, **(signed if turn.thoughts else {}))
        yield fragment(arguments, index=n)
    yield chunk("length" if turn.capped else "tool_calls" if turn.calls else "stop")
    yield {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}
    yield "[DONE]"


def check_responses(body):
    check_tool_settings(body)
    need(body["store"] is False, "this account may not store responses")
    need(body["input"], "input must not be empty")
    seen, awaited, thought, last = set(), set(), None, None
    for item in body["input"]:
        kind = item.get("type")
        if last == "reasoning":
            need("id" in item, "a reasoning item needs its following item")
        if kind == "reasoning":
            need(item.get("encrypted_content") == sign(item["id"]), "items are not persisted")
            need("summary" in item and "status" not in item, "a malformed reasoning item")
            thought = item["id"].split("_")[1]
        elif "id" in item:
            need(item["id"].split("_")[1] == thought, "an item needs its reasoning item")
        if kind == "function_call":
            check_call(item["call_id"], item["name"], item["arguments"], seen, ".{1,64}")
            awaited.add(item["call_id"])
        elif kind == "function_call_output":
            need(item["call_id"] in awaited, "no call found for this output")
            awaited.remove(item["call_id"])
        last = kind
    need(not awaited and last != "reasoning", "no output found for a call")


def responses_events(turn, body, number):
    items = []
    for n, thought in enumerate(turn.thoughts):
        item = {"type": "reasoning", "id": f"rs_{number}_{n}"}
        item["summary"] = [{"type": "summary_text", "text": thought}] if thought else []
        if "reasoning.encrypted_content" in body.get("include", ()):
            item["encrypted_content"] = sign(item["id"])
        items.append(item)
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{number}", "phase": "commentary"})
        items[-1] |= {"role": "assistant", "status": "completed", "content": content}
    for n, (name, arguments) in enumerate(turn.calls):
        ids = {"id": f"fc_{number}_{n}", "call_id": f"call_{number}_{n}"}
        items.append({"type": "function_call", **ids, "name": name, "arguments": arguments})
    for n, item in enumerate(items):
        begun = {key: item[key] for key in item.keys() & {"type", "id", "name", "call_id"}}
        yield {"type": "response.output_item.added", "output_index": n, "item": begun}
        if item["type"] == "message":
            yield {"type": "response.output_text.delta", "output_index": n, "delta": turn.text}
        elif item["type"] == "function_call":
            delta = {"output_index": n, "delta": item["arguments"]}
            yield {"type": "response.function_call_arguments.delta", **delta}
        yield {"type": "response.output_item.done", "output_index": n, "item": item}
    response = {"id": "resp_1", "output": items, "usage": {"input_tokens": 10, "output_tokens": 5}}
    if turn.capped:
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    response.setdefault("status", "completed")
    yield {"type": f"response.{response['status']}", "response": response}


def uncached(blocks):
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]


def prefix(body, count):
    """What a block of thinking in message number `count` is bound to."""
    earlier = [uncached(message["content"]) for message in body["messages"][:count]]
    return sign(uncached(body.get("system", [])), uncached(body.get("tools", [])), earlier)


def check_messages(body):
    check_tool_settings(body)
    roles = [message["role"] for message in body["messages"]]
    need(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles must alternate")
    need(json.dumps(body).count('"cache_control"') <= 4, "too many cache marks")
    need(
        body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "the cap is too low"
    )
    seen, awaited = set(), []
    for n, message in enumerate(body["messages"]):
        blocks = message["content"]
        need(blocks, "content must not be empty")
        need("thinking" not in blocks[-1]["type"], "a message may not end on thinking")
        results = [block.get("tool_use_id") for block in blocks[: len(awaited)]]
        need(sorted(map(str, results)) == sorted(awaited), "results must come first")
        need(sum(b["type"] == "tool_result" for b in blocks) == len(awaited), "a stray result")
        awaited = []
        for place, block in enumerate(blocks):
            match block["type"]:
                case "text":
                    need(block["text"].strip(), "text must not be blank")
                case "thinking":
                    signature = sign(prefix(body, n), place, block["thinking"])
                    need(block["signature"] == signature, "the thinking block's prefix changed")
                case "redacted_thinking":
                    need(block["data"] == sign(prefix(body, n), place, None), "bad redacted data")
                case "tool_use":
                    arguments = json.dumps(block["input"])
                    check_call(block["id"], block["name"], arguments, seen, "[A-Za-z0-9_-]+")
                    awaited.append(block["id"])
                case "tool_result":
                    need(block.get("content") or not block.get("is_error"), "an empty error")
                case other:
                    need(other in ("image", "document"), f"unknown block {other}")


def block_events(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def message_events(blocks, stop):
    """A whole Messages stream. Each block is its start followed by its deltas."""
    yield {"type": "message_start", "message": {"id": "msg_1", "usage": {"input_tokens": 10}}}
    for index, block in enumerate(blocks):
        yield from block_events(index, *block)
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def messages_events(turn, body, number):
    blocks = []
    for place, thought in enumerate(turn.thoughts):
        signature = sign(prefix(body, len(body["messages"])), place, thought)
        if thought is None:
            blocks.append([{"type": "redacted_thinking", "data": signature}])
            continue
        blocks.append([{"type": "thinking", "thinking": "", "signature": ""}])
        blocks[-1].append({"type": "thinking_delta", "thinking": thought})
        blocks[-1].append({"type": "signature_delta", "signature": signature})
    if turn.text:
        blocks.append([{"type": "text", "text": ""}, {"type": "text_delta", "text": turn.text}])
    for n, (name, arguments) in enumerate(turn.calls):
        start = {"type": "tool_use", "id": f"toolu_{number}_{n}", "name": name, "input": {}}
        blocks.append([start, {"type": "input_json_delta", "partial_json": arguments}])
    stop = "max_tokens" if turn.capped else "tool_use" if turn.calls else "end_turn"
    return message_events(blocks, stop)
