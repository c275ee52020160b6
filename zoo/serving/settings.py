"""What a server accepts, and from whom."""

import ipaddress
import os
import re
from dataclasses import dataclass

from zoo.data.questions import MAX_QUESTIONS
from zoo.plugins.errors import InputError

KEY_VARIABLE = "ZOO_API_KEY"
MB = 1 << 20


@dataclass(frozen=True)
class Limits:
    queue: int = 128
    """Requests in the server at once, from their first byte to their answer."""
    body_bytes: int = 20 * MB
    """As sent, and after decompression."""
    text_bytes: int = 2 * MB
    """Of a request without its images. Tokenising takes about a hundred times as much memory."""
    questions: int = MAX_QUESTIONS
    images: int = 8


class Refusal(Exception):
    """A request that gets this status. Any `InputError` gets 422."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def is_loopback(host: str) -> bool:
    """Any other name could resolve anywhere, so none is looked up."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"the key in {variable} must be printable ASCII, without spaces")
    return key or None


def key_for(host: str, is_waived: bool) -> str | None:
    key = read_key(KEY_VARIABLE)
    if not (key or is_waived or is_loopback(host)):
        raise InputError(
            f"other machines can reach {host!r}: set {KEY_VARIABLE} to a key for clients to send, or pass --no-key"
        )
    return key
