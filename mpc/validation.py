"""Validation of configuration files, options and saved models against their types, by msgspec.

A constraint is declared on the field's type, as in `steps: Annotated[int, in_range(1, 100)]`.
"""

import difflib
import re
import reprlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, SupportsFloat, Union, get_args, get_origin

import msgspec
from msgspec import Meta, inspect

from mpc.errors import InputError

_PathText = Annotated[str, Meta(pattern=r"^[^\0]*\Z", description="a path")]
_DESCRIPTIONS = {
    inspect.StrType: "text",
    inspect.BoolType: "true or false",
    inspect.VarTupleType: "a list of strings",
    inspect.DictType: "a table",
}


def in_range(low: float, high: float) -> Meta:
    return Meta(ge=low, le=high)


def one_of(choices: Collection[str]) -> Meta:
    pattern = "|".join(map(re.escape, choices))
    return Meta(pattern=rf"^({pattern})\Z", description=f"one of {', '.join(map(repr, choices))}")


def convert(value: Any, annotation: Any, key: str = "", directory: Path = Path()) -> Any:
    """Return parsed TOML or JSON as `annotation`, or raise an InputError that names the key.

    Paths are relative to `directory`, and one string may replace a tuple of strings. Tables are
    traversed here because msgspec's errors omit dict keys, and it ignores unknown dataclass keys.
    """
    if get_origin(annotation) is Union and value is not None:
        annotation = get_args(annotation)[0]  # The other member is None.
    origin, prefix = get_origin(annotation), f"{key}." if key else ""
    if annotation is Path:
        return value if isinstance(value, Path) else directory / _check(value, _PathText, key)
    if origin is dict:
        item_type, items = get_args(annotation)[1], _check(value, dict[str, Any], key).items()
        return {name: convert(item, item_type, prefix + name, directory) for name, item in items}
    if not is_dataclass(annotation):
        is_single_item = origin is tuple and isinstance(value, str)
        return _check([value] if is_single_item else value, annotation, key)
    table, types = _check(value, dict[str, Any], key), {f.name: f.type for f in fields(annotation)}
    for name in table:
        if name not in types:
            (nearest,) = difflib.get_close_matches(name[:100].lower(), types, n=1, cutoff=0)
            raise InputError(f"unknown key {prefix + name!r}; the nearest valid one is {nearest!r}")
    for field in fields(annotation):
        if field.name not in table and field.default is field.default_factory is MISSING:
            raise InputError(f"the key {prefix + field.name!r} is missing")
    arguments = {k: convert(item, types[k], prefix + k, directory) for k, item in table.items()}
    try:
        return annotation(**arguments)  # type: ignore[operator]
    except InputError as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from None


def convert_saved[T](value: Any, cls: type[T]) -> T:
    """Convert saved data. The ValueError may quote `value`, so it must not leave the party."""
    try:
        result: T = convert(value, cls)
    except InputError as error:
        raise ValueError(str(error)) from None
    return result


def convert_argument(value: Any, annotation: Any, key: str) -> Any:
    """Convert an SDK argument. A number may have any numeric type, and 3.0 is an integer."""
    if isinstance(value, SupportsFloat) and not isinstance(value, str):
        with suppress(ArithmeticError, TypeError, ValueError):
            return msgspec.convert(int(value) if value == int(value) else float(value), annotation)  # type: ignore[call-overload]
    return convert(value, annotation, key)


def validate_fields(instance: Any, skip: Collection[str] = ()) -> None:
    """Convert the fields of the frozen dataclass `instance` in place, except those in `skip`."""
    for field in fields(instance):
        if field.name not in skip:
            value = convert_argument(getattr(instance, field.name), field.type, field.name)
            object.__setattr__(instance, field.name, value)


def _check(value: Any, annotation: Any, key: str) -> Any:
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        expected = _describe_type(inspect.type_info(annotation)) or f"valid ({error})"
        raise InputError(f"{key} must be {expected}, not {reprlib.repr(value)}") from None


def _describe_type(info: inspect.Type) -> str | None:
    match info:
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
        case inspect.LiteralType(values=choices):
            return f"one of {', '.join(map(repr, choices))}"
        case inspect.IntType() | inspect.FloatType() if info.le is not None:
            noun = "a whole number" if isinstance(info, inspect.IntType) else "a number"
            return f"{noun} from {info.ge:,} to {info.le:,}"
    return _DESCRIPTIONS.get(type(info))
