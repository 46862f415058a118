"""Writes a folder of small, valid inputs for each fuzz target: python -m tests.fuzz.seeds DIR.

Each target's source says how it reads its input. DIR/request.dict has words to insert.
"""

import base64
import json
import struct
import sys
from pathlib import Path

import numpy as np

from tests.e2e.schemas import SCHEMAS
from tests.refs import kdtr

# A change of single bytes seldom leaves JSON whole, so these are whole members.
SCHEMA_MEMBERS: dict[str, list[object]] = {
    "type": ["object", "array", "string", "number", "integer", ["null", "boolean"], []],
    "$ref": ["#", "#/$defs/D", "#/properties/a", "#/anyOf/0", "#/type", "#/~"],
    "$defs": [{"D": {"$ref": "#"}}],
    "const": [1e308, "\0", {"a": []}],
    "enum": [[], [2**64, -0.0, "\\"]],
    "anyOf": [[{}, False], [{"$ref": "#"}]],
    "oneOf": [[{"type": "null"}, {"const": 1}]],
    "allOf": [[True], [{}, {}]],
    "properties": [{}, {"a": False, "b": {}}],
    "required": [["a", "a", "z"]],
    "additionalProperties": [False, {}],
    "items": [False, {}, [{}]],
    "prefixItems": [[], [{}, False]],
    "format": ["date-time", "duration", "email", "hostname", "time", "uri"],
    "pattern": ["", "^(a|b*)+$", "[^\\d-z]{2,}", "(?=a)", "\\u00e9\\x7f", "^(a{9}){9}?$"],
    "not": [{}],
    **{
        f"{end}{count}": [0, 1, 129, 2**31, -1, 1.5]
        for end in ("min", "max")
        for count in ("Items", "Length", "Properties")
    },
    **{
        bound: [0, -1e-7, 2**63, -(2**63), 1e308]
        for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    },
}


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def safetensors() -> list[bytes]:
    header = compact(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
            "b": {"dtype": "F32", "shape": [], "data_offsets": [12, 16]},
            "c": {"dtype": "F8_E4M3", "shape": [0, 2**62], "data_offsets": [16, 16]},
        }
    )
    return [header + b"\0" + bytes(16), struct.pack("<Q", len(header)) + header + bytes(16)]


def tokenizer() -> list[bytes]:
    text = "the 漢字 They'll<|im_end|> 12345\r\n\n  é€".encode()
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the"]
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens))
    end = {"id": 258, "content": "<|im_end|>", "lstrip": False}
    named = {"eos_token": "<|im_end|>", "bos_token": end, "add_bos_token": True}

    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    spellings = [*map(chr, [*printable, *range(256, 512 - len(printable))]), "th", "the"]
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [
        {**split, "pattern": {"Regex": r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"}},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    file = {
        "added_tokens": [end],
        "normalizer": {"type": "Sequence", "normalizers": []},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": {"type": "ByteLevel"},
        "model": {
            "type": "BPE",
            "merges": ["t h", ["th", "e"]],
            "vocab": {spelling: i for i, spelling in enumerate(spellings)},
        },
    }
    return [
        b"\0".join([text, compact({**named, "added_tokens_decoder": {"258": end}}), ranks]),
        b"\0".join([text, compact(named), compact(file)]),
    ]


def reply() -> list[bytes]:
    calls = b'\2\4functions.f:0\5 {"a": 1} \6\4 g:1000000000\n\5\6\3'
    return [b"\2Hm\1" + "é😀".encode() + calls, b"\x18\0a\1" + calls, b"\1xEND?aaab"]


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited Protobuf field, for a short payload."""
    tag = number << 3 | 2
    return bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + (
        bytes([len(payload)]) + payload
    )


def request() -> list[bytes]:
    schema = {
        "type": "object",
        "required": ["a"],
        "properties": {
            "a": {"type": "array", "items": {"$ref": "#/$defs/d"}, "description": "x\ny"},
            "b": {"anyOf": [{"enum": ["x", 1, None]}, {"type": ["string", "null"]}]},
            "c": {"type": "integer", "minimum": 0, "default": 1.5},
        },
        "additionalProperties": {"type": "boolean"},
        "$defs": {"d": {"type": "object", "properties": {"e": {"$ref": "#"}}}},
    }
    call = {"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": {}}}
    history = [
        {"role": "system", "content": "s", "name": "n"},
        {"role": "user", "content": [{"type": "text", "text": "é"}, {"type": "image_url"}]},
        {"role": "assistant", "reasoning_content": "r", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "functions.f:0", "content": "1"},
    ]
    user = [{"role": "user", "content": "u"}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    answer_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    chats = [
        {"model": "kimi", "messages": history, "thinking": {"type": "disabled"}},
        {"messages": user, "tools": tools, "tool_choice": "none"},
        {"messages": user, "tools": tools, "tool_choice": "required"},
        {"messages": user, "response_format": answer_format},
        {"messages": user, "stream": True, "stream_options": {"include_usage": True}, "n": 2},
    ]
    text = {
        "prompt": ["a", [1, 2]],
        "temperature": 0.5,
        "top_p": 1,
        "top_k": -1,
        "seed": 7,
        "logit_bias": {"5": -100},
        "stop": ["x"],
        "stop_token_ids": [3],
        "min_tokens": 1,
        "logprobs": 2,
    }
    sampling = field(3, b"\x0d" + struct.pack("<f", 0.5) + field(9, b"\x08\5\x15" + bytes(4)))
    message = field(1, field(1, b"user") + field(2, b"u"))
    tool = field(2, field(1, b"f") + field(3, b'{"type":"object"}'))
    return [
        *(bytes([route]) + compact(chat) for chat in chats for route in (0x24, 0x7C)),
        *(bytes([route]) + compact(one) for one in SCHEMAS.values() for route in (0x45, 0x46)),
        b"\1" + compact(text),
        b"\2" + compact({"messages": user}),
        b"\3" + compact({"tokens": [1, 256]}),
        b"\0" + field(1, b"a") + sampling + field(5, b"x"),
        b"\0" + field(2, field(1, b"\1\2")),
        b"\x18" + field(16, message + tool),
    ]


def dictionary() -> str:
    """In libFuzzer's format. Each member may go first in an object, or last."""
    members = [compact({key: v})[1:-1] for key, values in SCHEMA_MEMBERS.items() for v in values]
    words = [word for member in members for word in (member + b",", b"," + member)]
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in words)


def main(folder: Path) -> None:
    kdtr.write(folder / "kdtr/seed-0", {"a": np.ones((2, 3), np.float32), "b": 7})
    (folder / "request.dict").write_text(dictionary())
    for make in (reply, request, safetensors, tokenizer):
        corpus = folder / make.__name__
        corpus.mkdir(exist_ok=True)
        for i, seed in enumerate(make()):
            (corpus / f"seed-{i}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
