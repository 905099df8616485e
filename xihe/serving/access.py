"""Who may use the server: whoever has its key or, when it has none, programs on this machine and its own page."""

import hmac
import os
import re
from collections.abc import Mapping
from ipaddress import ip_address

from xihe.base.errors import UserError
from xihe.serving.errors import ApiError
from xihe.serving.options import KEY_VARIABLE


def is_loopback(host: str) -> bool:
    """By its spelling alone. What any other name resolves to is up to whoever owns it."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def key_for(host: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise UserError(f"{KEY_VARIABLE} travels in a header, so it must be ASCII without spaces")
    if not key and not is_loopback(host):
        raise UserError(
            f"--host {host!r} may be reached from other machines, so it needs an API key. "
            f"Put a long random one in the environment variable {KEY_VARIABLE}, or leave out --host"
        )
    return key or None


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    if key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return
    # Any site open in a browser here can send to 127.0.0.1. Its Origin gives it away; or its Host does, if it has
    # pointed its own name at this address (DNS rebinding).
    host = headers.get("host", "")
    name = re.sub(r":\d+$", "", host).strip("[]")
    if not is_loopback(name) or headers.get("origin") not in (None, f"http://{host}"):
        raise ApiError(403, f"other sites and host names are refused unless the server has a key in {KEY_VARIABLE}")
