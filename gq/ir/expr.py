"""Graph nodes, and the base class of the operators that they call.

Nodes are immutable, typed when they are made, and compared by identity.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gq.errors import GraphError
from gq.ir.arrays import NDArray
from gq.ir.attrs import Attrs, Span
from gq.ir.dims import Shape
from gq.ir.types import TensorType, TupleType, Type, dtype_name, require


class Kind(enum.Enum):
    """How an operator fuses and is lowered."""

    ELEMENTWISE = enum.auto()  # a scalar function of broadcast operands
    VIEW = enum.auto()  # the same elements under other indices
    BARRIER = enum.auto()  # its operand, stored
    REDUCTION = enum.auto()
    ANCHOR = enum.auto()  # a kernel of its own, which takes elementwise work as an epilogue
    JOIN = enum.auto()  # writes each operand to a part of its result
    OPAQUE = enum.auto()  # runs on the host, through `reference`


@dataclass(frozen=True)
class _Name:
    """On a class, the name under which it is saved; on an instance, its `label`."""

    saved: str

    def __get__(self, op: Op | None, _: type) -> str:
        return self.saved if op is None else op.label


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes; calling it makes a node.

    A subclass that sets `name` can be saved and loaded, so its fields must be plain data.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind] = Kind.OPAQUE
    foldable: ClassVar[bool] = True  # may a call on constants be replaced by its value?
    registry: ClassVar[dict[str, type[Op]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Op.registry[cls.name] = cls
            cls.name = _Name(cls.name)  # type: ignore[assignment]

    @property
    def label(self) -> str:
        """What the text form calls it, which may depend on attributes (`nn.conv1d`)."""
        return type(self).name

    def attributes(self, *args: Any, **_: Any) -> dict[str, Any]:
        """The keyword arguments with which its builder makes this call, given the operands."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def infer(self, *args: Any, **_: Any) -> Type:
        """The result's type, given the operands' types."""
        raise NotImplementedError

    def reference(self, *args: Any, **_: Any) -> Any:
        """The result in NumPy. For integers and elementwise floats, this fixes every bit."""
        raise NotImplementedError

    def expand(self, *args: Any, **_: Any) -> Expr | None:
        """The same value from simpler operators, or None if backends implement this call."""
        return None

    def __call__(self, *operands: Operand) -> Call:
        # A Python number takes the dtype of the last tensor, which is never `where`'s condition.
        like = next((x for x in reversed(operands) if isinstance(x, Expr)), None)
        return Call(self, [_as_expr(operand, like) for operand in operands])


class Expr:
    """A value in a graph. `name` is the user's name for the layer that it came from."""

    __slots__ = ("_type", "args", "name")
    __array_ufunc__ = None  # so that `array + node` asks the node

    _type: Type | None
    args: tuple[Expr, ...]
    name: str

    def _fill(self, **slots: object) -> None:
        for slot, value in slots.items():
            object.__setattr__(self, slot, value)

    def __setattr__(self, slot: str, value: object) -> None:
        raise AttributeError("graph nodes are immutable")

    @property
    def checked_type(self) -> Type:
        if self._type is None:
            raise GraphError(f"variable {self.name!r} has no shape, and none can be deduced")
        return self._type

    @property
    def type(self) -> TensorType:
        """`checked_type`, for a node that must be a tensor."""
        checked = self.checked_type
        if not isinstance(checked, TensorType):
            raise GraphError(f"expected a tensor, not the tuple {checked}")
        return checked

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """This node over other operands; itself if they are the same."""
        return self

    def astype(self, dtype: DTypeLike) -> Expr:
        name = dtype_name(dtype)
        return self if name == self.dtype else _op("cast", name)(self)

    def __getitem__(self, index: int) -> Expr:
        return TupleGetItem(self, index)

    def __iter__(self) -> Iterator[Expr]:
        checked = self.checked_type
        if not isinstance(checked, TupleType):
            raise GraphError(f"only a tuple can be unpacked, not {checked}")
        return (self[index] for index in range(len(checked.fields)))

    def __add__(self, other: Operand) -> Expr:
        return _op("add")(self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _op("add")(other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _op("subtract")(self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _op("subtract")(other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _op("multiply")(self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _op("multiply")(other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _op("divide")(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _op("divide")(other, self)

    def __neg__(self) -> Expr:
        return _op("negative")(self)

    def __abs__(self) -> Expr:
        return _op("abs")(self)

    def __lshift__(self, other: Operand) -> Expr:
        return _op("left_shift")(self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return _op("right_shift")(self, other)

    def __and__(self, other: Operand) -> Expr:
        return _op("bitwise_and")(self, other)

    def __or__(self, other: Operand) -> Expr:
        return _op("bitwise_or")(self, other)

    def __xor__(self, other: Operand) -> Expr:
        return _op("bitwise_xor")(self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _op("less")(self, other)

    def __le__(self, other: Operand) -> Expr:
        return _op("less_equal")(self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _op("less")(other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _op("less_equal")(other, self)

    def astext(self, show_meta_data: bool = False) -> str:
        """The text of the module that computes this value."""
        from gq.ir.module import IRModule

        return IRModule.from_expr(self).astext(show_meta_data)

    def __str__(self) -> str:
        return self.astext() if self.args else repr(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self._type}>"


type Operand = Expr | float | np.ndarray | np.generic


class Var(Expr):
    """An input. One made without a type gets it, once, from the first layer that reads it."""

    __slots__ = ()

    def __init__(self, name: str, type: Type | None = None) -> None:
        self._fill(name=name, _type=type, args=())

    @property
    def name_hint(self) -> str:
        return self.name

    @property
    def type_annotation(self) -> Type | None:
        return self._type

    @property
    def is_typed(self) -> bool:
        return self._type is not None

    def settle(self, type: Type) -> None:
        if not self.is_typed:
            self._fill(_type=type)


class Constant(Expr):
    """A read-only view of an array, which whoever made the node must not change."""

    __slots__ = ("data",)
    __match_args__ = ("data",)

    data: np.ndarray

    def __init__(self, data: ArrayLike, name: str = "") -> None:
        array = np.asarray(data).view(NDArray)
        array.flags.writeable = False
        self._fill(data=array, name=name, _type=TensorType(array.shape, array.dtype), args=())


class Literal(Constant):
    """A number that belongs to a formula, not to a model: kernels compile it in."""

    __slots__ = ()


class Call(Expr):
    """An operator over operands.

    It can also be copied as in Relay, `Call(call.op, args, call.attrs, call.type_args, call.span)`,
    though `op` already holds the attributes and no operator has type arguments.
    """

    __slots__ = ("op", "span")
    __match_args__ = ("op", "args")

    op: Op
    span: Span | None
    type_args = ()

    def __init__(
        self,
        op: Op,
        args: Sequence[Expr],
        name: str | Attrs | None = "",
        type_args: Sequence[Type] | None = (),
        span: Span | None = None,
    ) -> None:
        name = name if isinstance(name, str) else ""
        types = [arg.checked_type for arg in args]
        try:
            result = op.infer(*types)
        except (GraphError, TypeError, AttributeError) as error:
            where = f" at {name!r}" if name else ""
            raise GraphError(f"{op.label}({', '.join(map(str, types))}){where}: {error}") from None
        self._fill(op=op, args=tuple(args), name=name, span=span, _type=result)

    @property
    def attrs(self) -> Attrs:
        return Attrs(self.op.attributes(*self.args))

    def with_args(self, args: Sequence[Expr], name: str | None = None) -> Call:
        name = self.name if name is None else name
        if name == self.name and tuple(args) == self.args:
            return self
        if [arg.checked_type for arg in args] != [arg.checked_type for arg in self.args]:
            return Call(self.op, args, name, span=self.span)
        twin = object.__new__(Call)
        twin._fill(op=self.op, args=tuple(args), name=name, span=self.span, _type=self._type)
        return twin

    def named(self, name: str) -> Call:
        return self.with_args(self.args, name)

    def __repr__(self) -> str:
        return f"<{self.op.label} {self.name!r}: {self._type}>"


class Tuple(Expr):
    __slots__ = ()
    __match_args__ = ("args",)

    def __init__(self, fields: Sequence[Expr]) -> None:
        types = TupleType(tuple(field.checked_type for field in fields))
        self._fill(args=tuple(fields), name="", _type=types)

    @property
    def fields(self) -> tuple[Expr, ...]:
        return self.args

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return self if tuple(args) == self.args else Tuple(args)

    def __getitem__(self, index: int) -> Expr:
        return self.args[index]


class TupleGetItem(Expr):
    __slots__ = ("index",)
    __match_args__ = ("tuple_value", "index")

    index: int

    def __init__(self, tuple_value: Expr, index: int) -> None:
        whole = tuple_value.checked_type
        fields = whole.fields if isinstance(whole, TupleType) else ()
        require(0 <= index < len(fields), f"{whole} has no field {index}")
        self._fill(args=(tuple_value,), index=index, name="", _type=fields[index])

    @property
    def tuple_value(self) -> Expr:
        return self.args[0]

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return self if args[0] is self.tuple_value else args[0][self.index]


def _op(name: str, *attributes: object) -> Op:
    return Op.registry[name](*attributes)


def _as_expr(operand: Operand, like: Expr | None) -> Expr:
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, np.ndarray | np.generic):
        return Constant(operand)
    require(isinstance(operand, int | float), f"{operand!r} is not a node, an array or a number")
    if like is None or like.type.is_float:
        with np.errstate(over="ignore"):
            return Literal(np.array(operand, like.dtype if like else "float32"))
    limits = (
        (0, 1) if like.dtype == "bool" else (np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
    )
    fits = limits[0] <= operand <= limits[1] and operand == int(operand)
    require(fits, f"{operand} is not a value of {like.dtype}; cast the tensor first")
    return Literal(np.array(operand, like.dtype))
