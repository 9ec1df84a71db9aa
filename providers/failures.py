"""What went wrong in a model call, as a `ModelError` that holds no credential."""

import math
import re
import time
from base64 import b64encode
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from refold.agents.model import ModelError
from refold.events.masking import masking, tokens_in

_LONGEST_MESSAGE = 2000
_MALFORMED = (ArithmeticError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

# Codes that overrule the status: an empty account is a 429, and a garbled call on Groq is a 400.
_OUT_OF_FUNDS = re.compile("insufficient_quota|credit_balance|spend_limit|usage_limit")
_PASSING_CODES = {"tool_use_failed", "rate_limit_exceeded"}

# An error inside a stream often has no status. Unless its name blames the request, it may pass.
_BLAMES_REQUEST = re.compile(
    "invalid|authentication|permission|billing|not_found|too_large|context_(length|size)"
    "|content_filter|policy|unsupported|image|residency|validation",
    re.IGNORECASE,
)

# Keys echoed in part, tokens that a client fetches for each request, and passwords in other URLs.
_LOOKS_SECRET = (
    r"\bsk-[\w*.-]{6,}",
    r"\beyJ[\w.-]{16,}",
    r"(?<=Bearer )[\w.~+/=-]{16,}",
    r"(?<=://)[^/\s@]+(?=@)",
)
_PUBLIC_HEADERS = re.compile(
    r"host|accept.*|connection|content-.*|user-agent|x-stainless-.*|anthropic-(version|beta)"
)


def reported(
    body: object, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ModelError:
    """An error that a server sent, with an HTTP status or inside a stream."""
    headers = headers or {}
    error = _error_object(body)
    details = error.get("details")
    names = [details.get("error_code")] if isinstance(details, dict) else []
    names += [error.get("code"), error.get("type"), error.get("status")]
    codes = [name for name in names if isinstance(name, str) and name and not name.isdigit()]
    status = status or _stated_status(error)

    if headers.get("x-should-retry") in ("true", "false"):
        passing = headers["x-should-retry"] == "true"
    elif any(map(_OUT_OF_FUNDS.search, codes)):
        passing = False
    elif _PASSING_CODES.intersection(codes):
        passing = status != 413  # Groq's word for a request that exceeds a whole minute's quota
    elif status:
        passing = status in (408, 409, 429, 498) or (status >= 500 and status != 501)
    else:
        passing = not any(_BLAMES_REQUEST.search(code) for code in codes)

    text = str(error.get("message") or error.get("detail") or body or "no reason given")
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's upstream cause
        text += f": {metadata['raw']}"
    return ModelError(
        f"status {status}: {text}" if status else text,
        code=codes[0] if codes else f"http_{status}" if status else "error",
        passing=passing,
        retry_after=_retry_after(headers),
    )


def cut_off() -> ModelError:
    return ModelError("the stream ended before the reply did", code="cut_off", passing=True)


async def check_is_stream(response: Any) -> None:
    """Some gateways answer 200 with an error as plain JSON, and a wrong URL with a web page."""
    kind = _kind(response)
    if kind not in ("application/json", "text/html"):
        return
    body = await response.aread()
    if body.lstrip().startswith((b"data:", b"event:", b":")):
        return
    if kind == "application/json" and "error" in (answer := response.json()):
        raise reported(answer)
    raise _no_stream(kind)


def without_events(response: Any) -> ModelError:
    """Some servers do stream as plain text, so that type is only blamed once nothing has come."""
    kind = _kind(response)
    return _no_stream(kind) if kind and "stream" not in kind else cut_off()


def check_keys(client: Any) -> None:
    if any("\n" in key or "\r" in key for key in _keys(client)):
        raise ModelError("the API key has a line break in it", code="configuration")


def classed(error: Exception, sdk: Any, response: Any) -> ModelError:
    """Whatever a call raised, before its `response` began or after."""
    if isinstance(error, ModelError):
        return error
    if isinstance(error, sdk.APIStatusError) and response is None:
        return reported(error.body, error.status_code, error.response.headers)
    lost = isinstance(error, sdk.APIConnectionError)
    if isinstance(error, sdk.APIError) and not lost:
        return reported(error.body or error.message)
    cause = (lost and error.__cause__) or error
    kind = type(cause).__name__
    text = f"{kind}: {cause}".removesuffix(": ")
    if "Could not resolve authentication" in text:  # Anthropic's words name no variable
        return ModelError("there is no key: set ANTHROPIC_API_KEY", code="configuration")
    if "Event loop is closed" in text:  # and the pool has now dropped that loop's connections
        return ModelError("the client held a stale connection", code="connection", passing=True)
    if kind in ("UnsupportedProtocol", "LocalProtocolError") or (response is None and not lost):
        return ModelError(f"the request could not be sent ({text})", code="configuration")
    if not lost and isinstance(error, _MALFORMED):
        return ModelError(f"the stream is malformed ({text})", code="bad_stream", passing=True)
    host = _sent(error, response).url.netloc.decode()
    code = "timeout" if "Timeout" in kind else "connection"
    return ModelError(f"the connection to {host} failed ({text})", code=code, passing=True)


def credentials(client: Any, error: Exception, response: Any) -> list[str]:
    """Whatever in the client and in the failed request could be secret."""
    url = client.base_url
    # The SDKs take the authorization out of a failed request, so the client is asked too.
    found = [*_keys(client), *tokens_in(url.path)]
    if url.userinfo:
        found += [url.username, url.password]
        found.append(b64encode(f"{url.username}:{url.password}".encode()).decode())
    headers = list(client.default_headers.items())
    if sent := _sent(error, response):
        found += sent.url.params.values()
        headers += sent.headers.items()
    for name, value in headers:
        if isinstance(value, str) and not _PUBLIC_HEADERS.fullmatch(name.lower()):
            found += [value, *value.split()[1:]]  # also without its scheme, such as Bearer
    return found


def without(secrets: Iterable[str], error: ModelError, model: str) -> ModelError:
    """The error as it may be recorded: short, naming the model, with every secret masked."""
    mask = masking(secrets, _LOOKS_SECRET)
    return ModelError(
        f"{model}: {mask(str(error))[:_LONGEST_MESSAGE]}",
        code=mask(error.code)[:100],
        passing=error.passing,
        retry_after=error.retry_after,
    )


def _keys(client: Any) -> list[str]:
    found = [getattr(client, name, None) for name in ("api_key", "auth_token", "aws_session_token")]
    return [key for key in found if isinstance(key, str)]


def _kind(response: Any) -> str:
    return str(response.headers.get("content-type", "").partition(";")[0])


def _no_stream(kind: str) -> ModelError:
    return ModelError(f"the server sent {kind}, not a stream: check its URL", code="not_a_stream")


def _sent(error: Exception, response: Any) -> Any:
    return getattr(error if response is None else response, "request", None)


def _error_object(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _stated_status(error: dict[str, Any]) -> int | None:
    for key in ("status_code", "code"):
        if re.fullmatch("[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif ":" in value:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except (ValueError, OverflowError):
        return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
