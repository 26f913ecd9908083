"""Tells an error that ended the job from one that is only spoken of, or that the job dealt with."""

import re

HANDLING = r"skip|retry|retrie|recover|halv|(?:reduc|decreas|lower)ing|fall(?:ing)? back|trying (?!to)"

# Source code in a traceback, and advice on what to do if memory runs out, mention errors that did not happen.
_MERE_MENTION = re.compile(
    r"(?<![\w/\\.-])(?:[Ii]f|elif|except|raise|assert|import|grep|[Aa]void\w*|prevent\w*|[Ii]n case|may|might"
    r"|(?:can|[cw]ould) (?:cause|lead|result)|risk|[Ww]hen you|[Ss]hould you)\s(?:(?![.!] ).){0,100}$"
)


def is_mere_mention(text_before: str) -> bool:
    return _MERE_MENTION.search(text_before[-160:]) is not None
