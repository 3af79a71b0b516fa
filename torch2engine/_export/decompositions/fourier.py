"""torch.fft and the short-time transforms, on pairs of real tensors and ONNX's DFT."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .complex_numbers import Pair, is_complex
from .form import Decomposition, replaces


def dft(parts: Tensor, length: Any, axis: int, inverse: bool, onesided: bool) -> Tensor:
    """ONNX's DFT. The last axis holds the real part, or both parts. Each exporter replaces this by one node."""
    values = torch.view_as_complex(parts.contiguous()) if parts.shape[-1] == 2 else parts[..., 0]
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(function(values, int(length), axis).resolve_conj())


def _along_axis(signal: Any, length: Any, dim: int, norm: str | None, inverse: bool, onesided: bool) -> Pair:
    parts = [Pair.of(signal).real, Pair.of(signal).imag] if is_complex(signal) else [signal]
    parts = [part if part.is_floating_point() else part.to(torch.get_default_dtype()) for part in parts]
    axis = dim % signal.dim()
    length = signal.shape[axis] if length is None else length
    result = dft(torch.stack(parts, -1), length, axis, inverse, onesided)
    if power := {"ortho": 0.5, "forward": 1.0}.get(norm or ""):
        result = result * length ** (power if inverse else -power)
    return Pair(result[..., 0], result[..., 1])


def _inverse_real(spectrum: Any, length: Any, dim: int, norm: str | None) -> Tensor:
    """Every bin that has a mirror image counts twice. The others' imaginary parts are not read."""
    pair = Pair.of(spectrum)
    length = 2 * (pair.shape[dim] - 1) if length is None else length
    bins = torch.arange(pair.shape[dim], device=pair.device).reshape(-1, *[1] * (pair.dim() - 1 - dim % pair.dim()))
    single, unread = (bins == 0) | (bins * 2 >= length), bins * 2 > length
    real = torch.where(single, pair.real, 2 * pair.real).masked_fill(unread, 0)
    weighted = Pair(real, (2 * pair.imag).masked_fill(single, 0))
    return _along_axis(weighted, length, dim, norm, inverse=True, onesided=False).real


def _transform(kind: str, input: Any, lengths: Any, dims: Any, norm: str | None) -> Any:
    if dims is None:
        dims = range(-(input.dim() if lengths is None else len(lengths)), 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    *leading, (last, last_length) = zip(dims, lengths or [None] * len(dims), strict=True)
    if kind != "irfft":
        input = _along_axis(input, last_length, last, norm, kind == "ifft", kind == "rfft")
    for dim, length in leading:
        input = _along_axis(input, length, dim, norm, kind.startswith("i"), False)
    return _inverse_real(input, last_length, last, norm) if kind == "irfft" else input


def _family(kind: str) -> list[Decomposition]:
    def one(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
        return _transform(kind, input, [n], [dim], norm)

    def two(input: Any, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Any:
        return _transform(kind, input, s, dim, norm)

    def many(input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
        return _transform(kind, input, s, dim, norm)

    functions = {"": one, "2": two, "n": many}
    return [replaces(getattr(torch.fft, kind + end))(apply) for end, apply in functions.items()]


TRANSFORMS = [each for kind in ("fft", "ifft", "rfft", "irfft") for each in _family(kind)]


def _full_window(window: Tensor | None, n_fft: int, win_length: int | None, like: Tensor) -> Tensor:
    length = win_length or n_fft
    window = like.new_ones(length) if window is None else window
    return F.pad(window, ((n_fft - length) // 2, n_fft - length - (n_fft - length) // 2))


@replaces(torch.stft, Tensor.stft)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if is_complex(input) or align_to_window:
        return NotImplemented
    if center:
        input = F.pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode)[..., 0, :]
    frames = input.unfold(-1, n_fft, hop_length or n_fft // 4) * _full_window(window, n_fft, win_length, input)
    spectrum = _along_axis(frames, n_fft, -1, "ortho" if normalized else None, False, onesided is not False).transpose(
        -1, -2
    )
    return spectrum if return_complex else torch.view_as_real(spectrum)


@replaces(torch.istft, Tensor.istft)
def istft(
    input: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if return_complex:
        return NotImplemented
    hop = hop_length or n_fft // 4
    frames = _inverse_real(input, n_fft, -2, "ortho" if normalized else None)
    shape = _full_window(window, n_fft, win_length, frames)[:, None]
    # Overlap-add: each frame is a few hops long, and its k-th hop lands k places later.
    hops = -(-n_fft // hop)

    def overlap(columns: Tensor) -> Tensor:
        pieces = F.pad(columns, (0, 0, 0, hops * hop - n_fft)).split(hop, -2)
        total = functools.reduce(torch.add, (F.pad(piece, (k, hops - 1 - k)) for k, piece in enumerate(pieces)))
        return total.transpose(-1, -2).flatten(-2)

    signal = overlap(frames * shape) / overlap((shape**2).expand(-1, frames.shape[-1])).clamp(min=1e-11)
    start, end = n_fft // 2 * center, n_fft + hop * (frames.shape[-1] - 1)
    if length is None:
        return signal[..., start : end - start]
    return torch.cat([signal[..., start:end], signal.new_zeros((*signal.shape[:-1], length))], -1)[..., :length]
