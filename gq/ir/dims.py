"""Sizes that are only known at run time: polynomials over named dimensions."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from gq.errors import GraphError

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    # An empty batch makes `-1` in a reshape divide by zero.
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Unsolved:
    """A quotient, minimum or maximum that cannot be simplified until the sizes are known."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


type Monomial = tuple[str | Unsolved, ...]


@dataclass(frozen=True, repr=False)
class SymbolicDim:
    """A sum of products of names, in one canonical order so that `==` is meaningful."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _from_terms([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _from_terms((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        products = (
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


type Dim = int | SymbolicDim
type Shape = tuple[Dim, ...]


def as_dim(size: Dim | str) -> Dim:
    """A name becomes a named dimension, and any kind of integer an `int`."""
    if isinstance(size, str):
        return _atom(size)
    return size if isinstance(size, SymbolicDim) else operator.index(size)


def name_of(size: Dim) -> str | None:
    """The name, if `size` is one named dimension and nothing more."""
    match size:
        case SymbolicDim((((str(name),), 1),)):
            return name
    return None


def names_in(size: Dim) -> set[str]:
    names: set[str] = set()
    for atoms, _ in _terms(size):
        for atom in atoms:
            names |= {atom} if isinstance(atom, str) else names_in(atom.left) | names_in(atom.right)
    return names


def resolve(size: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `size` once every name has one."""

    def value(atom: str | Unsolved) -> int:
        if isinstance(atom, Unsolved):
            return _FUNCTIONS[atom.function](resolve(atom.left, sizes), resolve(atom.right, sizes))
        if atom not in sizes:
            raise GraphError(f"dimension {atom!r} is not the size of any input")
        return sizes[atom]

    return sum(factor * math.prod(map(value, atoms)) for atoms, factor in _terms(size))


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def minimum(a: Dim, b: Dim) -> Dim:
    return a if _at_most(a, b) else b if _at_most(b, a) else _unsolved("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if _at_most(a, b) else a if _at_most(b, a) else _unsolved("max", a, b)


def never_negative(size: Dim) -> bool:
    """True if `size >= 0` follows from every atom being a size."""
    return all(factor >= 0 for _, factor in _terms(size))


def may_equal(a: Dim, b: Dim) -> bool:
    """False only for sizes that surely differ. The rest is checked when a plan is made."""
    difference = a - b
    return isinstance(difference, SymbolicDim) or difference == 0


def _at_most(a: Dim, b: Dim) -> bool:
    """True if `a <= b` surely holds, as it does for `min(n, 512)` and `n`."""
    return _bounded_below(b - a) or b in _operands("min", a) or a in _operands("max", b)


def _bounded_below(size: Dim, depth: int = 2) -> bool:
    """`never_negative`, given also that `k * (n // k)` lies between `n - k + 1` and `n`.

    Without this, the size of an image would triple in length at each layer with "same" padding.
    """
    for atoms, factor in _terms(size) if depth else ():
        match atoms:
            case (Unsolved("floordiv", top, int(k)) as quotient,) if k > 0:
                worst = top - (k - 1) if factor > 0 else top
                times_k = (size - _atom(quotient) * factor) * k + worst * factor
                if _bounded_below(times_k + (k - 1), depth - 1):
                    return True
    return never_negative(size)


def _operands(function: str, size: Dim) -> tuple[Dim, ...]:
    match size:
        case SymbolicDim((((Unsolved() as atom,), 1),)) if atom.function == function:
            return atom.left, atom.right
    return ()


def _terms(size: Dim) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, SymbolicDim) else (((), int(size)),)


def _from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: Counter[Monomial] = Counter()
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=str))] += factor
    kept = [term for term in factors.items() if term[1]]
    if all(not atoms for atoms, _ in kept):
        return factors[()]
    return SymbolicDim(tuple(sorted(kept, key=lambda term: (-len(term[0]), str(term[0])))))


def _atom(atom: str | Unsolved) -> SymbolicDim:
    return SymbolicDim((((atom,), 1),))


def _unsolved(function: str, a: Dim, b: Dim) -> Dim:
    return _atom(Unsolved(function, *sorted((a, b), key=str)))


def _divide(dividend: Dim, divisor: Dim) -> Dim:
    if dividend == divisor:
        return 1
    (divisor_atoms, divisor_factor), *more = _terms(divisor)
    if more or divisor_factor == 0:
        return _atom(Unsolved("floordiv", dividend, divisor))
    whole, rest = [], []
    for atoms, factor in _terms(dividend):
        if factor % divisor_factor == 0 and Counter(divisor_atoms) <= Counter(atoms):
            left = Counter(atoms) - Counter(divisor_atoms)
            whole.append((tuple(left.elements()), factor // divisor_factor))
        else:
            rest.append((atoms, factor))
    remainder = _from_terms(rest)
    if isinstance(remainder, int) and isinstance(divisor, int):
        return _from_terms(whole) + remainder // divisor
    if remainder == 0:
        return _from_terms(whole)
    return _from_terms(whole) + _atom(Unsolved("floordiv", remainder, divisor))
