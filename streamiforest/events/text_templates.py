"""Reduces a free-text message to its template, by masking the tokens that vary.

A template depends on the message alone, so it is the same in every process and after a restart,
and there is no state to save.
"""

import re
from functools import lru_cache

from streamiforest.events.limits import TEXT_LENGTH

MASK = "<*>"

_MAX_SCANNED_CHARACTERS = 1000
_CACHE_SIZE = 4096
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_TOKEN = r"""[^\s=,;:()\[\]{}"<>|]"""
_VARIABLE = re.compile(
    rf"""
      (?<!\w)(?:"[^\s"]*+"|'[^\s']*+'|`[^\s`]*+`)           # a quoted name
    | (?<!{_TOKEN})(?:
          [a-z]++://[^\s"<>]*+                              # a URL
        | (?:[0-9A-Fa-f]{{2}}:){{5,}}+[0-9A-Fa-f]{{2}}      # a MAC address
        | (?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ ++)?        # the names in a date
          (?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)(?=\ ++0)
        | (?:
              (?<=\w=) | (?<=[Uu]ser\ )                     # a value after its name
            | (?<=for\ )(?={_TOKEN}++\ from\ )
            | (?={_TOKEN}*?(?:[0@\\]|/{_TOKEN}*/))          # a number, an id, an address, a path
            | (?=[.~]*+/\w)
            | (?=[a-fA-F]{{8,}}+\b)                         # hexadecimal with no digit
            | (?=[a-z_-]++\.(?:[a-z_-]++\.[a-z]|[a-z]{{2,3}}\b))  # a host or a file
          ){_TOKEN}++
    )
    """,
    re.VERBOSE,
)
_DOT_LEADER = re.compile(r"\.{3,}")
_MASK_RUN = re.compile(r"<\*>(?:[\s,;:|]*+<\*>)+")


def extract_template(text: str) -> str:
    """Return the first line of `text` with each run of variable tokens replaced by `MASK`.

    Variable tokens are those with a digit, paths, URLs, addresses, host, file and user names,
    quoted names, and the values in `key=value`. The result has at most `TEXT_LENGTH` characters.

    >>> extract_template("Received block blk_358 of size 67108864 from /10.251.42.84")
    'Received block <*> of size <*> from <*>'
    """
    line = text[:_MAX_SCANNED_CHARACTERS].lstrip().partition("\n")[0]
    if len(line) == _MAX_SCANNED_CHARACTERS:
        line = line.rpartition(" ")[0] or line  # The last token may be cut.
    # Messages that differ only in their digits share one cache entry.
    return _mask_variables(line.encode(errors="replace").translate(_DIGITS_TO_ZERO))


@lru_cache(maxsize=_CACHE_SIZE)
def _mask_variables(line: bytes) -> str:
    text = " ".join(_DOT_LEADER.sub(" ", line.decode()).split())
    return _MASK_RUN.sub(MASK, _VARIABLE.sub(MASK, text))[:TEXT_LENGTH]
