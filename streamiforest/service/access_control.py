"""Authentication, and the guards against cross-site requests and DNS rebinding."""

import base64
import binascii
import hmac
import ipaddress
import os
import re
from functools import lru_cache
from pathlib import Path

from streamiforest.errors import SettingsError

TOKEN_VARIABLE = "STREAMIFOREST_TOKEN"
MIN_TOKEN_LENGTH = 8


def read_token(token_file: Path | None) -> str | None:
    """Return the token in `token_file`, or else in `STREAMIFOREST_TOKEN`, or None."""
    if token_file is not None:
        source, token = f"`token_file` {token_file}", token_file.read_text("utf-8-sig", "replace")
    elif token := os.environ.get(TOKEN_VARIABLE, ""):
        source = TOKEN_VARIABLE
    else:
        return None
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token := token.strip()):
        raise SettingsError(
            f"the token in {source} must be at least {MIN_TOKEN_LENGTH} ASCII characters, "
            "without whitespace"
        )
    return token


def is_loopback_host(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def find_access_problem(
    token: str | None, method: str, path: str, headers: dict[bytes, bytes]
) -> tuple[int, str] | None:
    """Return the HTTP status and the cause if the request must be refused."""
    # A rebound DNS name gives another site same-origin access, but not the user's credentials.
    if token is None and not _is_loopback_authority(headers.get(b"host", b"localhost")):
        return 403, "without a token, the Host header must be localhost or a loopback address"
    if _is_cross_site(headers):
        is_link = headers.get(b"sec-fetch-dest") == b"document" and (method, path) == ("GET", "/")
        if not is_link:
            return 403, "requests from another site are not allowed"
    if token is not None and path != "/health":
        given_token = _parse_authorization(headers.get(b"authorization", b""))
        if not hmac.compare_digest(given_token, token.encode()):
            return 401, "send the token as 'Authorization: Bearer TOKEN', or as a Basic password"
    return None


@lru_cache(16)
def _is_loopback_authority(authority: bytes) -> bool:
    return is_loopback_host(re.sub(r":\d+$", "", authority.decode("latin-1")))


def _is_cross_site(headers: dict[bytes, bytes]) -> bool:
    """Browsers send Sec-Fetch-Site to secure origins, and Origin with every unsafe method."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


def _parse_authorization(header: bytes) -> bytes:
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    try:
        return (
            base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else b""
        )
    except binascii.Error:
        return b""
