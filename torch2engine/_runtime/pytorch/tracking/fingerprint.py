"""A checksum of tensors' bytes, computed on their device. It detects writes that leave `Tensor._version` unchanged."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._core.gpu import cuda
from .contents import checksum

_PIECE = 64 << 10
_THREADS = 256
_BYTES = operator.attrgetter("nbytes")
# Each block sums one piece (address, bytes) of the table: every 32-bit word times an odd hash of its position.
# So any change to one word changes the sum, and other changes leave it alone once in about 2**32.
_SOURCE = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry checksum(.param .u64 table_at, .param .u64 total_at) {
    .reg .pred done;
    .reg .b32 block, thread, index, words, size, word, key, shifted, low, high;
    .reg .b64 at, start, sum, wide;
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    ld.param.u64 at, [table_at];
    mad.wide.u32 at, block, 16, at;
    ld.global.u64 start, [at];
    ld.global.u32 size, [at + 8];
    shr.u32 words, size, 2;
    mov.u64 sum, 0;
    mov.u32 index, thread;
WORDS:
    setp.ge.u32 done, index, words;
    @done bra TAIL;
    mad.wide.u32 at, index, 4, start;
    ld.global.nc.u32 word, [at];
    mad.lo.u32 key, block, 16384, index;
    mul.lo.u32 key, key, 0x9E3779B1;
    shr.u32 shifted, key, 15;
    xor.b32 key, key, shifted;
    mul.lo.u32 key, key, 0x85EBCA6B;
    shr.u32 shifted, key, 13;
    xor.b32 key, key, shifted;
    or.b32 key, key, 1;
    mad.wide.u32 sum, word, key, sum;
    add.u32 index, index, 256;
    bra WORDS;
TAIL:
    mad.lo.u32 index, words, 4, thread;
    setp.ge.u32 done, index, size;
    @done bra GATHER;
    mad.wide.u32 at, index, 1, start;
    ld.global.u8 word, [at];
    mad.lo.u32 key, block, 4, thread;
    mad.lo.u32 key, key, 0x3C6EF362, 0x7F4A7C15;
    mul.lo.u32 key, key, key;
    mad.wide.u32 sum, word, key, sum;
GATHER:
    mov.u32 index, 16;
LANES:
    mov.b64 {low, high}, sum;
    shfl.sync.down.b32 low, low, index, 31, 0xFFFFFFFF;
    shfl.sync.down.b32 high, high, index, 31, 0xFFFFFFFF;
    mov.b64 wide, {low, high};
    add.u64 sum, sum, wide;
    shr.u32 index, index, 1;
    setp.ne.u32 done, index, 0;
    @done bra LANES;
    and.b32 index, thread, 31;
    setp.eq.u32 done, index, 0;
    ld.param.u64 at, [total_at];
    @done red.global.add.u64 [at], sum;
    ret;
}
"""


@functools.cache
def _kernel(device: int) -> cuda.Kernel:
    with cuda.Device(device):
        return cuda.Kernel(_SOURCE, "checksum")


class Fingerprint:
    """Checksums a set of tensors without keeping them alive. One kernel reads all those on a GPU; the host waits."""

    def __init__(self) -> None:
        self._layout: list[object] = []
        self._tables: dict[int, Tensor] = {}
        self._on_host: list[int] = []
        self._forms = 0

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        addresses = list(map(Tensor.data_ptr, tensors))
        layout: list[object] = [addresses, list(map(Tensor.stride, tensors)), list(map(_BYTES, tensors))]
        if layout != self._layout:
            self._plan(tensors)
            self._layout = layout
        sums = [self._forms]
        for device, table in self._tables.items():
            total = torch.zeros(1, dtype=torch.int64, device=table.device)
            with cuda.Device(device):
                stream = torch._C._cuda_getCurrentRawStream(device)
                _kernel(device).launch(len(table), _THREADS, stream, table.data_ptr(), total.data_ptr())
            sums.append(int(total.item()))
        sums += [checksum(tensors[index]) for index in self._on_host]
        return tuple(sums)

    def _plan(self, tensors: Sequence[Tensor]) -> None:
        pieces: dict[int, list[tuple[int, int]]] = {}
        self._on_host = []
        for index, tensor in enumerate(tensors):
            if not tensor.numel():
                continue
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            start, span = tensor.data_ptr(), (last + 1) * tensor.element_size()
            if tensor.is_cuda and start % 4 == 0:
                own = pieces.setdefault(tensor.device.index, [])
                own += [(start + offset, min(_PIECE, span - offset)) for offset in range(0, span, _PIECE)]
            else:
                self._on_host.append(index)
        self._tables = {device: torch.tensor(rows, device=f"cuda:{device}") for device, rows in pieces.items()}
        self._forms = hash(tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors))
