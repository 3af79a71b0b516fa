"""Complex tensors as pairs of real ones, which both exporters can write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .form import both, replaces, untraced

# Functions that treat the two parts alike.
_LINEAR = {
    *("getitem", "view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "movedim", "swapaxes", "contiguous", "clone", "detach", "cpu", "cuda", "repeat", "flip"),
    *("roll", "narrow", "select", "index_select", "gather", "split", "chunk", "unbind", "cat", "stack", "pad", "sum"),
    *("mean", "cumsum", "neg", "add", "sub", "zeros_like", "where", "resolve_conj", "fft_fftshift", "fft_ifftshift"),
    *("diagonal", "diff", "expand_as", "t", "tile", "tril", "triu", "unfold", "repeat_interleave", "empty_like"),
    *("new_zeros", "new_empty", "trace", "ravel"),
}
_REAL_VALUED = {"zeros", "ones", "empty", "eye", "zeros_like", "ones_like", "empty_like", "new_zeros", "to", "type"}


class Pair:
    """Stands in for a complex tensor while the model is traced."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def of(cls, value: Any) -> Pair:
        if isinstance(value, Pair):
            return value
        if isinstance(value, Tensor) and not is_complex(value):
            return cls(value, torch.zeros_like(value))
        with untraced():  # A number, or a complex tensor that the model holds.
            parts = [
                part.clone() if isinstance(part, Tensor) else torch.tensor(float(part))
                for part in (value.real, value.imag)
            ]
        return cls(*parts)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func.__name__, func, args, kwargs or {})

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    def is_complex(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT", "H", "mH"):
            imag = -self.imag if "H" in name else self.imag
            return Pair(*(getattr(part, name.replace("H", "T")) for part in (self.real, imag)))
        if name in ("shape", "size", "dim", "ndim", "device", "numel", "is_cuda"):
            return getattr(self.real, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: apply(name, getattr(Tensor, name), (self, *args), kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        pair = Pair.of(value)
        self.real[index], self.imag[index] = pair.real, pair.imag


def _method(name: str, flipped: bool = False) -> Callable[..., Any]:
    return lambda *args: apply(name, getattr(Tensor, f"__{name}__"), args[::-1] if flipped else args, {})


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow", "neg", "abs", "getitem"):
    setattr(Pair, f"__{_name}__", _method(_name))
for _name in ("add", "sub", "mul", "truediv", "matmul"):
    setattr(Pair, f"__r{_name}__", _method(_name, flipped=True))


def is_complex(value: Any) -> bool:
    with untraced():
        return isinstance(value, (Pair, complex)) or (isinstance(value, Tensor) and value.is_complex())


def _multiplied(multiply: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Pair:
    if not is_complex(left):
        return Pair(multiply(left, right.real), multiply(left, right.imag))
    if not is_complex(right):
        return Pair(multiply(left.real, right), multiply(left.imag, right))
    real = multiply(left.real, right.real) - multiply(left.imag, right.imag)
    return Pair(real, multiply(left.real, right.imag) + multiply(left.imag, right.real))


def _quotient(left: Any, right: Any) -> Pair:
    if not is_complex(right):
        return Pair(left.real / right, left.imag / right)
    return _quotient(
        _multiplied(lambda a, b: a * b, left, Pair(right.real, -right.imag)), right.real**2 + right.imag**2
    )


def _angle(z: Pair) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _moved(z: Pair, *args: Any, **kwargs: Any) -> Pair:
    def real(value: Any) -> Any:
        return value.real if isinstance(value, Pair) else value.to_real() if isinstance(value, torch.dtype) else value

    if any(isinstance(value, torch.dtype) and not value.is_complex for value in (*args, *kwargs.values())):
        raise NotImplementedError("a cast from complex to real; take .real")
    return Pair(*(part.to(*map(real, args), **tree_map(real, kwargs)) for part in (z.real, z.imag)))


def _einsum(rule: str, *operands: Any) -> Any:
    """The rule is linear in each operand, so a complex one splits it in two."""
    given = list(operands if not isinstance(operands[0], (list, tuple)) else operands[0])
    index = next((index for index, each in enumerate(given) if is_complex(each)), None)
    if index is None:
        return torch.einsum(rule, *given)
    pair = given[index]
    real, imag = (_einsum(rule, *given[:index], part, *given[index + 1 :]) for part in (pair.real, pair.imag))
    return Pair(real.real - imag.imag, real.imag + imag.real) if is_complex(real) else Pair(real, imag)


def _power(z: Pair, power: Any) -> Any:
    if is_complex(power):
        raise NotImplementedError("a complex exponent")
    return torch.polar(z.abs() ** power, _angle(z) * power)


_RULES: dict[str, Callable[..., Any]] = {
    "mul": functools.partial(_multiplied, lambda a, b: a * b),
    **dict.fromkeys(("matmul", "mm", "bmm"), functools.partial(_multiplied, torch.matmul)),
    "einsum": _einsum,
    "div": _quotient,
    "truediv": _quotient,
    "abs": lambda z: (z.real**2 + z.imag**2).sqrt(),
    "angle": _angle,
    **dict.fromkeys(("conj", "conj_physical"), lambda z: Pair(z.real, -z.imag)),
    "adjoint": lambda z: z.mH,
    "inverse": lambda z: torch.linalg.inv(z),
    "log": lambda z: Pair(z.abs().log(), _angle(z)),
    "masked_fill": lambda z, mask, value: torch.where(mask, value, z),
    "ones_like": lambda z: Pair.of(torch.ones_like(z.real)),
    "reciprocal": lambda z: 1 / z,
    "sgn": lambda z: z / z.abs().masked_fill(z.abs() == 0, 1),
    "sqrt": lambda z: _power(z, 0.5),
    "square": lambda z: z * z,
    "exp": lambda z: torch.polar(z.real.exp(), z.imag),
    "pow": _power,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "is_complex": lambda z: True,
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
    "to": _moved,
}


def apply(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A torch function of which some operand is complex."""
    name = name.strip("_") if name.startswith("__") else name
    args = tree_map(lambda value: Pair.of(value) if is_complex(value) else value, tuple(args))
    if name in _RULES:
        return _RULES[name](*args, **kwargs)
    if name not in _LINEAR or (name == "pad" and kwargs.get("value")):
        raise NotImplementedError(f"{name} on complex numbers")
    # Real operands that are added to complex ones, or joined with them, are complex too.
    operands = {"add": slice(2), "sub": slice(2), "cat": slice(1), "stack": slice(1), "where": slice(1, 3)}.get(
        name, slice(0)
    )
    lifted = list(args)
    lifted[operands] = tree_map(Pair.of, lifted[operands])
    real, imag = (
        func(*tree_map(lambda v, p=part: getattr(v, p) if isinstance(v, Pair) else v, lifted), **kwargs)
        for part in ("real", "imag")
    )
    return Pair(real, imag) if isinstance(real, Tensor) else tuple(map(Pair, real, imag))


def real_as_complex(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call that asks for real numbers in a complex type, such as `torch.zeros(n, dtype=torch.cfloat)`."""
    if name == "cfloat":
        return Pair.of(args[0].float())
    kinds = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype) and value.is_complex]
    if not kinds or name not in _REAL_VALUED:
        return NotImplemented
    args, kwargs = tree_map(lambda value: value.to_real() if value is kinds[0] else value, (args, kwargs))
    return Pair.of(func(*args, **kwargs))


@replaces(torch.complex)
def from_parts(real: Tensor, imag: Tensor) -> Pair:
    return Pair(*torch.broadcast_tensors(real, imag))


@replaces(torch.polar)
def polar(abs: Tensor, angle: Tensor) -> Pair:
    return Pair(abs * angle.cos(), abs * angle.sin())


@replaces(*both("view_as_complex"))
def view_as_complex(input: Tensor) -> Pair:
    return Pair(input[..., 0], input[..., 1])
