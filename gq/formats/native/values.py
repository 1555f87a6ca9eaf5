"""Attributes as JSON. An array is a tuple, and an object has one key, which names its kind."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from gq.errors import UnsupportedError
from gq.ir import Function, GlobalVar, Op, SymbolicDim, TensorType, TupleType
from gq.ir.dims import Unsolved
from gq.ops import Window

RECORDS: Mapping[str, type] = {
    "window": Window,
    "dim": SymbolicDim,
    "unsolved": Unsolved,
    "tensor_type": TensorType,
    "tuple_type": TupleType,
}
_RECORD_KINDS = {cls: kind for kind, cls in RECORDS.items()}


class Encoder:
    """Collects the `tensors` that values refer to. A function must be in `numbers` by then."""

    def __init__(self, numbers: Mapping[Any, int]) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._numbers = numbers

    def tensor(self, array: np.ndarray) -> str:
        key = str(len(self.tensors))
        self.tensors[key] = np.require(array, array.dtype.newbyteorder("="), "C")
        return key

    def __call__(self, value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | int() | float() | str():
                return value
            case tuple():
                return [self(item) for item in value]
            case list():
                return {"list": [self(item) for item in value]}
            case Mapping():
                return {"map": [[self(key), self(item)] for key, item in value.items()]}
            case bytes():
                return {"bytes": self.tensor(np.frombuffer(value, np.uint8))}
            case np.ndarray():
                return {"array": self.tensor(value)}
            case Function():
                return {"function": self._numbers[value]}
            case GlobalVar():
                return {"global": [value.name_hint, self(value.ret_type)]}
            case Op() if "name" in vars(type(value)):
                return {"op": [type(value).name, self._fields(value)]}
            case _ if type(value) in _RECORD_KINDS:
                return {_RECORD_KINDS[type(value)]: self._fields(value)}
        raise TypeError(f"{type(value).__name__} is neither plain data nor a named operator")

    def _fields(self, record: Any) -> dict[str, Any]:
        cls: type = type(record)
        fields = {name: getattr(record, name) for name in field_types(cls)}
        _check_fields(cls, fields)
        return {name: self(value) for name, value in fields.items()}


class Decoder:
    """The inverse of `Encoder`. It builds nothing but plain data, records and operators."""

    def __init__(self, nodes: Mapping[int, Any], tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors
        self._nodes = nodes

    def __call__(self, value: Any) -> Any:
        match value:
            case None | int() | float() | str():
                return value
            case list():
                return tuple(map(self, value))
            case {"op": [name, fields]}:
                if name not in Op.registry:
                    raise UnsupportedError(f"this gq has no operator {name!r}")
                return self._record(Op.registry[name], fields)
            case {"list": items}:
                return list(map(self, items))
            case {"map": pairs}:
                return dict(map(self, pairs))
            case {"bytes": key}:
                return self.tensors[key].tobytes()
            case {"array": key}:
                return self.tensors[key]
            case {"function": number} if isinstance(self._nodes[number], Function):
                return self._nodes[number]
            case {"global": [str(name), result]}:
                return GlobalVar(name, expect(self(result), TensorType | TupleType))
        [(kind, fields)] = value.items()
        return self._record(RECORDS[kind], fields)

    def _record(self, cls: type, encoded: Mapping[str, Any]) -> Any:
        if unknown := encoded.keys() - field_types(cls).keys():
            raise UnsupportedError(f"this gq's {cls.__name__} has no {min(unknown)!r}")
        fields = {name: self(value) for name, value in encoded.items()}
        _check_fields(cls, fields)
        return cls(**fields)


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    """The annotation of each field that is saved."""
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def expect(value: Any, hint: Any) -> Any:
    """`value`, if it is of the type `hint`."""
    if not _conforms(value, hint):
        raise TypeError(f"expected {hint}, not {type(value).__name__}")
    return value


def _check_fields(cls: type, fields: Mapping[str, Any]) -> None:
    """Numbers are printed into kernels, so text must never get into a numeric field."""
    for name, value in fields.items():
        if not _conforms(value, field_types(cls)[name]):
            raise TypeError(f"{cls.__name__}.{name} cannot be {value!r:.60}")


def _conforms(value: Any, hint: Any) -> bool:
    if isinstance(hint, typing.TypeAliasType):
        return _conforms(value, hint.__value__)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple and isinstance(value, tuple):
        hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(hints) == len(value) and all(map(_conforms, value, hints))
    if hint in (int, bool, float):
        whole = isinstance(value, int | np.integer | np.bool_)
        return whole or (hint is float and isinstance(value, float | np.floating))
    return hint is Any or isinstance(value, origin or hint)
