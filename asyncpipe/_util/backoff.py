"""How long a server has asked to be left alone."""

import contextlib
import email.utils
import math
import time
from collections.abc import Mapping
from typing import Any

_CAUSES = 4  # libraries wrap each other's errors


def in_headers(headers: Any) -> float:
    """The seconds that `Retry-After` names, as a number or a date; 0 if it is missing or unreadable.

    >>> in_headers({"retry-after": "7"}), in_headers({"Retry-After": "soon"}), in_headers(None)
    (7.0, 0.0, 0.0)
    """
    pairs = headers.items() if hasattr(headers, "items") else ()
    value = next((str(value) for name, value in pairs if str(name).lower() == "retry-after"), "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value)) if math.isfinite(float(value)) else 0.0
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def in_error(error: BaseException | None) -> float:
    """The same from the reply that an error, or one of its causes, carries: as aiohttp, httpx, Azure or botocore do."""
    for _ in range(_CAUSES):
        if error is None:
            break
        response = getattr(error, "response", None)
        botocore = response.get("ResponseMetadata", {}).get("HTTPHeaders") if isinstance(response, Mapping) else None
        places = getattr(error, "headers", None), getattr(response, "headers", None), botocore
        if seconds := max(map(in_headers, places)):
            return seconds
        error = error.__cause__ or error.__context__
    return 0.0
