"""Serialisation of a fitted classifier as JSON values. docs/scoring.md gives the format."""

from dataclasses import asdict, fields
from typing import Any, Literal

import msgspec
import numpy as np

from mpc.models.learners.bags.model import BagModel
from mpc.models.learners.bags.options import BagOptions
from mpc.models.learners.selection.fit import SelectionModel
from mpc.models.learners.selection.options import SelectionOptions
from mpc.validation import convert_saved

Classifier = BagModel | SelectionModel
_DTYPES = {"f": "<f8", "i": "<i8"}
# The saved keys of each model's fields after `options`, in field order.
_ARRAY_KEYS = {
    "bags": ("buckets", "weights", "bias", "top"),
    "select": ("votes", "chosen", "mean", "spread", "neighbours", "weights"),
}


class _SavedArray(msgspec.Struct):
    dtype_kind: Literal["f", "i"] = msgspec.field(name="type")
    shape: list[int]
    data: bytes  # Base64 in the file.


def serialize_classifier(model: Classifier, **names: list[Any]) -> dict[str, Any]:
    """Return `model` as JSON values. `names` holds a bag model's `bags` and `classes`."""
    method = "bags" if isinstance(model, BagModel) else "select"
    values = (_encode_array(getattr(model, field.name)) for field in fields(model)[1:])
    arrays = msgspec.to_builtins(dict(zip(_ARRAY_KEYS[method], values, strict=True)))
    return {"method": method, "options": asdict(model.options), **names, "arrays": arrays}


def deserialize_classifier(saved: Any) -> Classifier:
    """Raise ValueError, LookupError or TypeError if `saved` is damaged."""
    keys = _ARRAY_KEYS[saved["method"]]
    encoded = msgspec.convert(saved["arrays"], dict[str, _SavedArray | list[_SavedArray]])
    if encoded.keys() != set(keys):
        raise ValueError("an array is missing or unknown")
    arrays = (_decode_array(encoded[key]) for key in keys)
    if saved["method"] == "bags":
        return BagModel(convert_saved(saved["options"], BagOptions), *arrays)
    return SelectionModel(convert_saved(saved["options"], SelectionOptions), *arrays)


def _encode_array(value: Any) -> Any:
    if isinstance(value, list):
        return [_encode_array(array) for array in value]
    kind = value.dtype.kind
    return _SavedArray(kind, list(value.shape), value.astype(_DTYPES[kind]).tobytes())


def _decode_array(saved: _SavedArray | list[_SavedArray]) -> Any:
    if isinstance(saved, list):
        return [_decode_array(array) for array in saved]
    array = np.frombuffer(saved.data, _DTYPES[saved.dtype_kind]).reshape(saved.shape)
    if not np.isfinite(array).all():
        raise ValueError("a number is not finite")
    return array
