"""Parses `key=value` pairs, as logfmt and other logs write them."""

import re

import msgspec

from streamiforest.sources.source import Event

_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_KEY = r"[\w.@/:-]++"
# nginx lists each upstream attempt in one value: 502, 200
_TOKEN = re.compile(rf"(?:({_KEY})=|(?=\S))({_QUOTED}|\S*+(?:(?<=,) [\d-]\S*+)*+)")
_LOGFMT_START = re.compile(rf"{_KEY}=(?:{_QUOTED}|\S*+)\s++{_KEY}=")
_NUMBER_START = frozenset("-0123456789")
_CONSTANTS = {"true": True, "false": False, "": None, "-": None}
_MAX_INTEGER_DIGITS = 19
_decode_number = msgspec.json.Decoder(int | float).decode
_decode_string = msgspec.json.Decoder(str).decode


def parse_value(text: str) -> bool | int | float | str | None:
    """Return the number, boolean or null that `text` spells, or else `text`. "007" stays text."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text[0] in _NUMBER_START and text[-1].isdigit():
        try:
            number: int | float = _decode_number(text)
        except msgspec.DecodeError:
            return text
        # Hexadecimal ids such as 12e345 are valid JSON numbers too.
        is_id = len(text) > _MAX_INTEGER_DIGITS if type(number) is int else text.isalnum()
        return text if is_id else number
    return text


def parse_pairs(text: str) -> Event:
    """Parse pairs. Values with no key are named `extra_1`, `extra_2` and so on."""
    fields: Event = {}
    unnamed_count = 0
    for key, value in _TOKEN.findall(text):
        if not key:
            unnamed_count += 1
            key = f"extra_{unnamed_count}"
        fields[key] = parse_value(_unquote_value(value) if value[:1] == '"' else value)
    return fields


def parse_logfmt_line(line: str) -> Event | None:
    """Parse a line that starts with two pairs. Words with no key are joined as `context`."""
    if not _LOGFMT_START.match(line):
        return None
    event: Event = {}
    words = []
    for key, value in _TOKEN.findall(line):
        if key:
            event[key] = parse_value(_unquote_value(value) if value[:1] == '"' else value)
        else:
            words.append(value)
    if words:
        event.setdefault("context", " ".join(words))
    return event


def _unquote_value(text: str) -> str:
    if "\\" in text:
        try:
            return _decode_string(text)
        except msgspec.DecodeError:
            text = text.replace('\\"', '"')
    return text[1:].removesuffix('"')
