"""The .t2e file: a zip of a JSON manifest and the data that it lists. docs/file-format.md describes it."""

from __future__ import annotations

import hashlib
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import onnx

from . import __version__
from ._arrays import DTYPES, StoredArray, numpy_dtype
from ._calls.contract import Contract
from ._calls.signature import Signature
from ._engine import Engine
from ._files import PathLike, explain_file, opened, replacing
from ._graph.graph import Graph, all_graphs, all_nodes
from ._program import Host, Part, Program, Reference
from ._report import Report
from ._spool import Chunk, Spool, blocks
from ._tensorrt import FLAVOURS
from .errors import LoadError, brief

FORMAT = 1
_MARK = "torch2engine"  # An empty first member, so that a file's kind shows in its first bytes.
_MANIFEST = "torch2engine.json"
_MANIFEST_CHECKSUM = "torch2engine.sha256"
_LARGEST_MANIFEST = 64 << 20


def save_program(program: Program, path: PathLike) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(archive)
        writer.member(_MARK, [])
        manifest = {
            "format": FORMAT,
            "written_by": __version__,
            "report": program.report.to_dict(),
            "cuda_graphs": program.cuda_graphs,
            "host": program.host and writer.host(program.host),
            "engines": [writer.part(f"engines/{number}", part) for number, part in enumerate(program.parts)],
            "checksums": writer.checksums,
        }
        text = json.dumps(manifest, indent=1).encode()
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        archive.writestr(zipfile.ZipInfo(_MANIFEST_CHECKSUM), hashlib.sha256(text).hexdigest())


class _Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.checksums: dict[str, str] = {}

    def member(self, name: str, pieces: Iterable[bytes]) -> str:
        digest = hashlib.sha256()
        with self._archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        self.checksums[name] = digest.hexdigest()
        return name

    def arrays(self, name: str, arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
        return {
            "data": self.member(name, (piece for array in arrays.values() for piece in array.data)),
            "arrays": [{"name": key, "dtype": array.dtype, "shape": array.shape} for key, array in arrays.items()],
        }

    def model(self, name: str, model: onnx.ModelProto | None) -> str | None:
        return model and self.member(name, [model.SerializeToString()])

    def host(self, host: Host) -> dict[str, Any]:
        return {
            "signature": host.signature.to_json(),
            "contract": host.contract.to_json(),
            "on_cpu": host.on_cpu,
            "state": self.arrays("state", host.state),
        }

    def part(self, folder: str, part: Part) -> dict[str, Any]:
        graph, engine, reference = part.graph, part.engine, part.reference
        return {
            "submodule": part.path,
            "signature": part.signature.to_json(),
            "contract": graph.contract.to_json(),
            "graph": self.model(f"{folder}/graph.onnx", graph.skeleton),
            "derivation": self.model(f"{folder}/derivation.onnx", graph.derivation),
            "rewrites": dict(graph.rewrites),
            "weights": self.arrays(f"{folder}/weights", graph.weights),
            "plan": engine
            and {
                "flavour": engine.flavour.module,
                "version": engine.version,
                "tf32": engine.tf32,
                "data": self.member(f"{folder}/plan", engine.stored_plan),
                "kernels": self.member(f"{folder}/kernels", engine.kernels),
            },
            "reference": reference
            and {
                side: self.arrays(
                    f"{folder}/reference-{side}", {str(n): a for n, a in enumerate(getattr(reference, side))}
                )
                for side in ("inputs", "outputs")
            },
        }


def load_program(path: PathLike, known: Mapping[str, Any]) -> Program:
    """`known` has the classes and values that outputs may be built from."""
    with opened(path) as file:
        try:
            return _Reader(file, known).program()
        except _NewerFormatError as error:
            raise LoadError(
                f"{path} has format {error}, but torch2engine {__version__} reads up to {FORMAT}. Upgrade torch2engine."
            ) from None
        except Exception as error:  # Whatever a damaged file trips over, it is the file's fault.
            cause = explain_file(file)
            if cause and ".t2e" not in cause:
                raise LoadError(f"{path} is not a .t2e file: it is {cause}") from error
            raise LoadError(
                f"{path} is cut short, altered or not a .t2e file ({brief(error, 200)}). "
                "Copy or convert it again. ONNX files go to torch2engine.convert."
            ) from error


class _NewerFormatError(Exception):
    pass


class _Reader:
    def __init__(self, file: IO[bytes], known: Mapping[str, Any]) -> None:
        self._archive = archive = zipfile.ZipFile(file)
        self._known = known
        self._spool = Spool()
        if archive.getinfo(_MANIFEST).file_size > _LARGEST_MANIFEST:
            raise ValueError("the manifest is too large")
        text = archive.read(_MANIFEST)
        self._manifest = json.loads(text)
        if self._manifest["format"] > FORMAT:
            raise _NewerFormatError(self._manifest["format"])
        with archive.open(_MANIFEST_CHECKSUM) as stored:
            if stored.read(65).decode() != hashlib.sha256(text).hexdigest():
                raise ValueError("the manifest's checksum is wrong")
        # Members are stored, not compressed, so together they cannot be larger than the file.
        self._room = file.seek(0, 2)

    def member(self, name: str) -> Chunk:
        self._room -= self._archive.getinfo(name).file_size
        if self._room < 0:
            raise ValueError(f"{name} claims more bytes than the file has")
        digest = hashlib.sha256()

        def pieces() -> Iterator[bytes]:
            with self._archive.open(name) as file:
                for piece in blocks(file):
                    digest.update(piece)
                    yield piece

        chunk = self._spool.add(pieces())
        if digest.hexdigest() != self._manifest["checksums"][name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return chunk

    def arrays(self, entry: Mapping[str, Any]) -> dict[str, StoredArray]:
        data, offset, arrays = self.member(entry["data"]), 0, {}
        for item in entry["arrays"]:
            if item["dtype"] not in DTYPES or min(item["shape"], default=0) < 0:
                raise ValueError(f"the array {item['name']!r} is malformed")
            size = math.prod(item["shape"]) * numpy_dtype(item["dtype"]).itemsize
            arrays[item["name"]] = StoredArray(
                item["dtype"], tuple(item["shape"]), Chunk(data.spool, data.offset + offset, size)
            )
            offset += size
        if offset != data.size:
            raise ValueError(f"{entry['data']} has the wrong size")
        return arrays

    def model(self, name: str) -> onnx.ModelProto:
        model = onnx.load_model_from_string(self.member(name).read())
        tensors = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]
        tensors += [attribute.t for node in all_nodes(model.graph) for attribute in node.attribute]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError(f"{name} refers to other files")
        return model

    def part(self, entry: Mapping[str, Any]) -> Part:
        derivation = entry["derivation"] and self.model(entry["derivation"])
        contract = Contract.from_json(entry["contract"])
        graph = Graph(
            self.model(entry["graph"]), self.arrays(entry["weights"]), contract, derivation, entry["rewrites"], True
        )
        engine = reference = None
        if plan := entry["plan"]:
            stored = self.member(plan["data"]), self.member(plan["kernels"])
            engine = Engine(graph, FLAVOURS[plan["flavour"]], plan["version"], *stored, plan["tf32"])
        if sides := entry["reference"]:
            reference = Reference(*(list(self.arrays(sides[side]).values()) for side in ("inputs", "outputs")))
        return Part(entry["submodule"], Signature.from_json(entry["signature"], self._known), graph, engine, reference)

    def program(self) -> Program:
        manifest = self._manifest
        parts = [self.part(entry) for entry in manifest["engines"]]
        if not parts:
            raise ValueError("it lists no engine")
        host = None
        if entry := manifest["host"]:
            call = Signature.from_json(entry["signature"], self._known), Contract.from_json(entry["contract"])
            host = Host(*call, tuple(entry["on_cpu"]), self.arrays(entry["state"]))
        return Program(parts, Report.from_dict(manifest["report"]), manifest["cuda_graphs"], host)
