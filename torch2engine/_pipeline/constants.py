"""What an engine has built in and a refit cannot change: attributes, variables, and tensors that are not weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from .._core.calls.call import Call
from .._core.options import Options
from .._core.program import Basis, Constants, Program
from .._export.describe import Source, described
from .._export.stages import exported
from .._runtime.pytorch.model_state import preserve_state
from .._runtime.pytorch.tracking.attributes import AttributeSnapshot, attribute_reads, first_difference
from .._runtime.pytorch.view import own_forward
from .._verify.torch_reference import TorchReference
from ..errors import Error, VerificationError
from .caching import graph_digest


def exports_the_same(model: nn.Module, calls: Sequence[Call], options: Options, basis: Basis) -> bool:
    """Many attributes are only counters or caches. An export tells, in a fraction of a build's time."""
    if not basis.exported:
        return False
    exporter, _, wanted = basis.exported.rpartition(":")
    try:
        with described(model, None, calls, options) as source:
            return graph_digest(exported(source, exporter, options, source.export_limit), source) == wanted
    except Error:
        return False


def constants_of(source: Source, options: Options) -> Constants:
    reference = source.torch_reference
    model = reference.model
    runner = reference.gpu_copy or reference.own
    with attribute_reads(runner.model) as reads:
        runner.call(source.verifier.calls[0])
    runner.restore()
    pinned = replace(options, dynamic_axes=source.engine_spec.dynamic_axes, profiles=list(source.engine_spec.profiles))
    return Constants(frozenset(reads), AttributeSnapshot(model, reads, own_forward(model)).checksums(model), pinned)


def require_same_constants(model: nn.Module, program: Program, basis: Basis) -> None:
    """The caller's model may differ from the converted one in its weights, and in what the graph does not depend on."""
    if (constants := basis.constants) is None or not basis.exported:
        return
    with preserve_state(model):
        now = AttributeSnapshot(model, constants.reads, own_forward(model)).checksums(model)
    weights = program.parts[0].graph
    given = {*weights.weights, *(each.name for each in (weights.derivation.graph.input if weights.derivation else ()))}
    name = first_difference(*({k: v for k, v in each.items() if k not in given} for each in (constants.checksums, now)))
    if name is None:
        return
    runner = TorchReference.like(model, program.signature, program.engine_spec, basis.on_cpu, False).own
    calls = [program.signature.call(runner.tensors(arrays)) for arrays in basis.samples]
    if not exports_the_same(model, calls, constants.options, basis):
        raise VerificationError(
            f"The model differs from the one that was converted in {name!r}, which the engine has built in. "
            "So it computes something else now. Convert it again. The engine keeps its old weights."
        )
