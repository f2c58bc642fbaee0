"""Splits the line after `%uplift` into words, with a file's name as it was typed."""

import re
import shlex

from uplift_nb._core.errors import UpliftError
from uplift_nb._files import SUFFIX

# Only at the start of a word, since a file's name or a password may hold the sign too.
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")
# These commands take one file, so all that stands before their first flag is its name.
_BARE_NAME = re.compile(
    r"\s*(?P<command>(save|report)(\s+--overwrite)?)\s+(?P<name>[^-#\s\"'].*?)(?P<rest>\s+--\w.*)?"
)


def split(line: str) -> list[str]:
    """A backslash stands for itself, as in a path on Windows, unless a space follows it."""
    if found := _BARE_NAME.fullmatch(line.rstrip()):
        name = _without_comment(found["name"])
        flags = split(found["rest"] or "") if name == found["name"] else []
        return [*found["command"].split(), name.replace("\\ ", " "), *flags]
    lexer = shlex.shlex(_COMMENT.sub(r"\1", line).replace("\\ ", "\0"), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return [word.replace("\0", " ") for word in lexer]
    except ValueError as error:
        raise UpliftError(str(error)) from None


def _without_comment(name: str) -> str:
    """`run #2` and `run # 2.uplift` are names. `run # the first` and `a.uplift #old` are not."""
    for sign in re.finditer(r"\s+#(\s|$)?", name):
        before = name[: sign.start()]
        if before.endswith(SUFFIX) or (sign[1] is not None and not name.endswith(SUFFIX)):
            return before
    return name
