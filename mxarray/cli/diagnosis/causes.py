"""What is known about a failure, and when two failures have the same cause."""

import re
from typing import TypedDict

from mxarray.cli.diagnosis.calls import Call

_NUMBER = r"0x[0-9a-f]+|\d+(?:x\d+)+|\d+(?:\.\d+)*(?:e[-+]?\d+)?|(?:nan|inf)\b"
# Digits inside a name (float16, EZ1001, aclnnMatmulV3) and error codes tell causes apart, so they stay.
_VARYING = re.compile(rf"(?P<code>\b(?:code(?: is)?|ret)[ :=]*\d+)|(?<!\w)[-+]?(?:{_NUMBER})", re.IGNORECASE)


class Cause(TypedDict):
    """The evidence comes from the first of its checks."""

    checks: list[str]
    message: str
    """In full, as it was raised."""
    call: Call | None
    """The operator that raised it."""
    frame: str | None
    """The mxarray frame that made that call, or else the one that raised."""
    vendor_calls: list[Call]
    """If no operator raised, those of the vendor that the check called."""
    note: str | None


def cause(
    message: str,
    call: Call | None = None,
    frame: str | None = None,
    vendor_calls: list[Call] | None = None,
    note: str | None = None,
) -> Cause:
    frame = frame or (call["stack"][0] if call and call["stack"] else None)
    return Cause(
        checks=[], message=message, call=call, frame=frame, vendor_calls=vendor_calls or [], note=note
    )


def generalized(message: str) -> str:
    """A message without its sizes, values, addresses, times and process ids."""
    text = _VARYING.sub(lambda match: match["code"] or "#", " ".join(message.split()))
    return re.sub(r"#(?:[ ,:.-]*#)*,?", "#", text)


def operators(cause: Cause) -> list[str]:
    """The operator that raised, or else the suspects."""
    return sorted(
        {call["operator"] for call in ([cause["call"]] if cause["call"] else cause["vendor_calls"])}
    )


def same(a: Cause, b: Cause) -> bool:
    return operators(a) == operators(b) and generalized(a["message"]) == generalized(b["message"])
