"""Keeps the credentials in URLs out of errors and logs. HTTP libraries quote a failed request's URL in full."""

import re

REDACTED = "[redacted]"
# The model cache leaves what has such a name out of its keys, so a change would lose recorded answers.
SECRET_NAME = re.compile(
    r"authorization|auth$|^key$|(api|access|subscription|virtual|functions).?key|token$|secret|cookie|^sig$|signature"
    r"|passw|credential|^code$",
    re.IGNORECASE,
)

_PASSWORD = re.compile(r"(://[^\s/?#@:]{0,200}:)[^\s/?#@]{1,2000}(?=@)")
_PARAMETER = re.compile(r"""([?&])([\w.-]{1,100})=([^\s&#'"<>()]+)""")
_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w%+/=.~-]{24,}")


def without_url_secrets(text: str) -> str:
    """Blanks passwords, and query parameters that are named or shaped like credentials."""
    return _PARAMETER.sub(_parameter, _PASSWORD.sub(rf"\1{REDACTED}", text))


def _parameter(found: re.Match[str]) -> str:
    mark, name, value = found.groups()
    return f"{mark}{name}={REDACTED}" if SECRET_NAME.search(name) or _LIKE_A_KEY.fullmatch(value) else found[0]
