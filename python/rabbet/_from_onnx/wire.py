"""Cuts the weights out of a serialised model without copying them.

Protobuf's parser copies every byte, and refuses a message over 2 GB. So the wire format is walked
first, only as far as the large `raw_data` fields, and each is replaced by a note of where it lies.
What is left is small, and `onnx` parses it.
"""

from __future__ import annotations

from onnx import TensorProto

from rabbet._from_onnx import limits
from rabbet_runtime.errors import ModelError

SPAN_KEY = "rabbet.span"
"""The key, in a tensor's `external_data`, of "offset:length" within the model's own bytes."""

_LARGE = 1024
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = 9

# For each message, the numbers of the fields that can lead to a tensor, and their messages.
_LEADS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def without_weights(data: memoryview) -> bytes:
    """The serialised model `data`, with spans in place of its large `raw_data` fields."""
    return _rewrite(data, 0, len(data), "model", 0)


def _rewrite(data: memoryview, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > 3 * limits.NESTING + 4:
        raise ModelError(f"subgraphs are nested deeper than the limit of {limits.NESTING}")
    pieces: list[bytes | memoryview] = []
    copied = position = start
    while position < end:
        field_start = position
        key, payload, position = _field(data, position, end)
        if position - payload < _LARGE:
            continue
        if message == "tensor" and key >> 3 == _RAW_DATA:
            replacement = _span(payload, position - payload)
        elif inner := _LEADS[message].get(key >> 3):
            body = _rewrite(data, payload, position, inner, depth + 1)
            replacement = _encode(key) + _encode(len(body)) + body
        else:
            continue
        pieces += [data[copied:field_start], replacement]
        copied = position
    return b"".join([*pieces, data[copied:end]])


def _field(data: memoryview, position: int, end: int) -> tuple[int, int, int]:
    """The key of the field at `position`, and where its payload starts and ends."""
    key, payload = _varint(data, position, end)
    wire_type = key & 7
    if key < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
        raise ModelError(f"not an ONNX model, or a damaged one: byte {position} starts no field")
    if wire_type == _VARINT:
        return key, payload, _varint(data, payload, end)[1]
    if wire_type == _DELIMITED:
        length, payload = _varint(data, payload, end)
    else:
        length = 8 if wire_type == _FIXED64 else 4
    if payload + length > end:
        raise _truncated(position, payload + length - end)
    return key, payload, payload + length


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : min(end, start + 10)]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, start + count + 1
    raise _truncated(start, 1)


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _span(offset: int, length: int) -> bytes:
    """Fields to append to a tensor: serialised messages merge when they are concatenated."""
    note = TensorProto()
    note.external_data.add(key=SPAN_KEY, value=f"{offset}:{length}")
    return bytes(note.SerializeToString())


def _truncated(position: int, missing: int) -> ModelError:
    return ModelError(
        f"truncated, or not an ONNX model: the field at byte {position} needs {missing} more "
        "bytes than there are; download or export the model again"
    )
