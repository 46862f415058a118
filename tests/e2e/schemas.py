"""JSON Schemas of many kinds, by name. Most strings are bounded, so that a toy model ends them."""

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}


def record(**properties: object) -> dict[str, object]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def array(items: object, **more: object) -> dict[str, object]:
    return {"type": "array", "items": items, "maxItems": 3, **more}


def string(**more: object) -> dict[str, object]:
    return {"type": "string", **more}


SCHEMAS = {
    "flag": FLAG,
    "null": {"type": "null"},
    "const": {"const": {"a": [1, None]}},
    "enum": {"enum": ["red", "a/b", 'say "é"', 3, 0.1, None, [True]]},
    "integer range": {"type": "integer", "minimum": -120, "exclusiveMaximum": 35},
    "multiple": {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
    "number range": record(x={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}),
    "any number": record(x={"type": "number"}),
    "any string": record(text=string()),
    "short string": SHORT,
    "exact length": array(string(minLength=4, maxLength=4)),
    "pattern": string(pattern=r"^[A-Z]{2}-\d{3}$"),
    "wild pattern": string(pattern=r"^.{1,3}[^a]$"),
    "date": string(format="date"),
    "ipv6": string(format="ipv6"),
    "ipv4": string(format="ipv4"),
    "uuid": string(format="uuid"),
    "type list": {
        "type": ["integer", "null", "string"],
        "maxLength": 2,
        "minimum": 1,
        "maximum": 5,
    },
    "record": record(z=FLAG, a=DIGIT),
    "optional": {"type": "object", "properties": {"a": FLAG, "b": DIGIT}, "maxProperties": 1},
    "odd names": record(**{'q"\\': FLAG, "é😀": DIGIT, "": FLAG}),
    "names of notes": record(a=record(title=FLAG), b=record(description=DIGIT)),
    "unlisted": {"type": "object", "required": ["a"], "maxProperties": 1},
    "map": {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    "nested": record(a=record(b=record(c=SHORT))),
    "list": array(DIGIT, minItems=2),
    "matrix": array(array(FLAG, minItems=1), minItems=1),
    "records": array(record(id=DIGIT), minItems=1),
    "tuple": {"type": "array", "prefixItems": [DIGIT, SHORT], "items": False},
    "any of": {"anyOf": [record(a=FLAG), array(DIGIT), SHORT]},
    "one of": {"oneOf": [record(k={"const": "a"}, v=FLAG), record(k={"const": "b"}, v=DIGIT)]},
    "all of one": {"allOf": [record(a=SHORT)], "description": "A note"},
    "definitions": {**record(a={"$ref": "#/$defs/D"}), "$defs": {"D": array(DIGIT)}},
    "recursive": record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
}
