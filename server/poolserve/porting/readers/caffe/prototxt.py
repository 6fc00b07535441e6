"""The protobuf text format, parsed without caffe.proto, to which forks of Caffe add fields."""

import json
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

_CLOSING_BRACKETS = {"{": "}", "<": ">"}
_BOOLEANS = {"true": True, "True": True, "false": False, "False": False}


class Message(dict[str, list[Any]]):
    """The values of each field. A value is a Message, a string, a number or a boolean."""

    def get_value(self, name: str, default: Any = None) -> Any:
        """Return the last value of field `name`, or `default` if it has none."""
        return (self.get(name) or [default])[-1]

    def get_message(self, name: str) -> "Message":
        """Return the value of field `name`, or an empty message."""
        message: Message = self.get_value(name, Message())
        return message


def parse_prototxt(data: bytes) -> Message:
    """Return the message in `data`. Raise ValueError if it is malformed or truncated."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    tokenizer = text_format.Tokenizer(text.splitlines())
    try:
        return _parse_message(tokenizer, closing_bracket=None)
    except text_format.ParseError as error:
        if tokenizer.AtEnd():
            raise ValueError("it is truncated inside a field or a block") from error
        position = f"line {error.GetLine()}, column {error.GetColumn()}"
        raise ValueError(f"it has a syntax error or is truncated at {position}") from error


def _parse_message(tokenizer: text_format.Tokenizer, closing_bracket: str | None) -> Message:
    message = Message()
    while not (tokenizer.TryConsume(closing_bracket) if closing_bracket else tokenizer.AtEnd()):
        name = tokenizer.ConsumeIdentifier()
        tokenizer.TryConsume(":")
        message.setdefault(name, []).extend(_parse_values(tokenizer))
        if not tokenizer.TryConsume(","):
            tokenizer.TryConsume(";")
    return message


def _parse_values(tokenizer: text_format.Tokenizer) -> Iterator[Any]:
    if not tokenizer.TryConsume("["):
        yield _parse_value(tokenizer)
        return
    while not tokenizer.TryConsume("]"):
        yield _parse_value(tokenizer)
        tokenizer.TryConsume(",")


def _parse_value(tokenizer: text_format.Tokenizer) -> Any:
    token = tokenizer.token
    if token in _CLOSING_BRACKETS:
        tokenizer.NextToken()
        return _parse_message(tokenizer, _CLOSING_BRACKETS[token])
    if token.startswith(("'", '"')):
        return tokenizer.ConsumeString()
    if token[:1].isalpha():
        return _BOOLEANS.get(token, tokenizer.ConsumeIdentifier())
    try:
        return tokenizer.ConsumeInteger()
    except text_format.ParseError:
        return tokenizer.ConsumeFloat()
