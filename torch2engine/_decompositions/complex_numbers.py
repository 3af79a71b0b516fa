"""Complex tensors as pairs of real ones, which TorchScript can export."""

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
}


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


def _product(multiply: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Pair:
    if not is_complex(left):
        return Pair(multiply(left, right.real), multiply(left, right.imag))
    if not is_complex(right):
        return Pair(multiply(left.real, right), multiply(left.imag, right))
    real = multiply(left.real, right.real) - multiply(left.imag, right.imag)
    return Pair(real, multiply(left.real, right.imag) + multiply(left.imag, right.real))


def _quotient(left: Any, right: Any) -> Pair:
    if not is_complex(right):
        return Pair(left.real / right, left.imag / right)
    return _quotient(_product(lambda a, b: a * b, left, Pair(right.real, -right.imag)), right.real**2 + right.imag**2)


def _angle(z: Pair) -> Tensor:
    origin = (z.real == 0) & (z.imag == 0)
    slope = torch.atan(z.imag / z.real.masked_fill(origin, 1))
    half_turn = torch.where(z.imag < 0, torch.full_like(slope, -torch.pi), torch.full_like(slope, torch.pi))
    return torch.where(z.real < 0, slope + half_turn, slope)


def _moved(z: Pair, *args: Any, **kwargs: Any) -> Pair:
    def real(value: Any) -> Any:
        return value.real if isinstance(value, Pair) else value.to_real() if isinstance(value, torch.dtype) else value

    if any(isinstance(value, torch.dtype) and not value.is_complex for value in (*args, *kwargs.values())):
        raise NotImplementedError("a cast from complex to real; take .real")
    return Pair(*(part.to(*map(real, args), **tree_map(real, kwargs)) for part in (z.real, z.imag)))


_RULES: dict[str, Callable[..., Any]] = {
    "mul": functools.partial(_product, lambda a, b: a * b),
    "matmul": functools.partial(_product, torch.matmul),
    "einsum": lambda rule, *operands: _product(
        functools.partial(torch.einsum, rule), *(operands if len(operands) > 1 else operands[0])
    ),
    "div": _quotient,
    "truediv": _quotient,
    "abs": lambda z: (z.real**2 + z.imag**2).sqrt(),
    "angle": _angle,
    "conj": lambda z: Pair(z.real, -z.imag),
    "exp": lambda z: torch.polar(z.real.exp(), z.imag),
    "pow": lambda z, power: torch.polar(z.abs() ** power, _angle(z) * power),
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
    if name not in _LINEAR:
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


@replaces(torch.complex, only_torchscript=True)
def from_parts(real: Tensor, imag: Tensor) -> Pair:
    return Pair(*torch.broadcast_tensors(real, imag))


@replaces(torch.polar, only_torchscript=True)
def polar(abs: Tensor, angle: Tensor) -> Pair:
    return Pair(abs * angle.cos(), abs * angle.sin())


@replaces(*both("view_as_complex"), only_torchscript=True)
def view_as_complex(input: Tensor) -> Pair:
    return Pair(input[..., 0], input[..., 1])
