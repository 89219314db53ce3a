"""Refuses a credential that `keepwarm run` would send to a provider that it is not meant for.

The variable that `run` sets can override a gateway that the program names in its own code or files.
So where `run` has had to assume the provider, its address takes only that provider's credentials.
The check is written into the address, so it holds for every path, and for a `run` inside a `run`.
"""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from aiohttp import web

from keepwarm.providers.credentials import KEY_SHAPES, KeyShape
from keepwarm.proxy.refusing import Refused

_CHECKED = re.compile(rf"/if-({'|'.join(KEY_SHAPES)})-key(?=/)")
# Headers and query fields: the providers' own, and those like Helicone-Auth or x-portkey-api-key.
_CARRIES_CREDENTIAL = re.compile(
    r"(^|(api|access|secret|subscription|virtual|functions|gateway|auth)[-_]?)key$"
    r"|(auth|authorization|authentication|token|secret|password|credentials?|jwt)$"
)
_NOT_SENT_OR_NOT_SECRET = re.compile(r"x-keepwarm-|proxy-authorization|.*(page|idempotency)")


def checked_path(provider: str) -> str:
    """What goes before `/NAME` in an address that takes only this provider's credentials."""
    return f"/if-{provider}-key"


def is_checked(address: str) -> bool:
    return bool(_CHECKED.match(urlsplit(address).path))


def split_check(target: str) -> tuple[KeyShape | None, str]:
    """The shape that a request's target asks for, and the rest of the target."""
    found = _CHECKED.match(target)
    return (KEY_SHAPES[found[1]], target[found.end() :]) if found else (None, target)


def check_credentials(shape: KeyShape, request: web.BaseRequest, path: str, origin: str) -> None:
    credentials = list(_credentials(request))
    if not all(map(shape.fits, credentials)):
        problem = f"has a credential that does not look like one of {shape.maker}'s"
    elif not credentials and request.body_exists and path not in shape.sign_in_paths:
        problem = f"has no {shape.maker} credential"  # as a prompt for a local model would
    else:
        return
    # Not 401 or 403: agents retry those, or hide the message and ask for a new sign-in.
    raise Refused(
        400,
        "foreign_credential",
        f"A call was not sent to {origin}: it {problem}, and that address is only `keepwarm run`'s "
        f"assumption. Export {shape.variable} with the base URL that the program should reach "
        "(your gateway's, or the provider's own), and run it again.",
    )


def _credentials(request: web.BaseRequest) -> Iterator[str]:
    for name, value in (*request.headers.items(), *request.query.items()):
        name = name.lower()
        if _CARRIES_CREDENTIAL.search(name) and not _NOT_SENT_OR_NOT_SECRET.match(name):
            # A client may have joined repeated headers.
            words = value.replace(",", " ").split()
            yield from (word for word in words if word.lower() not in ("bearer", "token"))
