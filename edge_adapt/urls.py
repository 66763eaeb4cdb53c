"""URLs as camera manuals print them: with a password that nobody escaped."""

import re
from urllib.parse import quote, unquote

# The last @ ends the credentials. One in a path after host:port must therefore be written %40.
_CREDENTIALS = re.compile(r"([a-z][a-z0-9+]*://)([^\s:/]*)(?::(.*))?@", re.IGNORECASE)
_SECRET_FIELD = re.compile(r"((?:pass|pwd|pas\b|token|secret|key|auth|sig)[a-z_]*=)[^&\s]*", re.IGNORECASE)


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", text, re.IGNORECASE))


def escaped(url: str) -> str:
    """The URL with its user name and password percent-encoded, whether or not they already were."""

    def encode(match: re.Match[str]) -> str:
        return (
            match[1] + ":".join(quote(unquote(part), safe="") for part in match.groups()[1:] if part is not None) + "@"
        )

    return _CREDENTIALS.sub(encode, url, 1)


def redacted(text: str) -> str:
    """Any text, with the credentials of a URL in it left out."""
    return _SECRET_FIELD.sub(r"\1***", _CREDENTIALS.sub(r"\1", text)) if "://" in text else text
