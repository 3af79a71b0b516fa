"""The .t2e file: a zip of a JSON manifest and the data that it lists. docs/file-format.md describes it."""

from __future__ import annotations

import hashlib
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import onnx

from ... import __version__
from ...errors import EnvironmentProblem, InputError, LoadError, brief
from ..arrays import DTYPES, StoredArray, is_shape, numpy_dtype
from ..calls import structure
from ..calls.kinds import State
from ..calls.signature import Signature
from ..calls.spec import SEED, EngineSpec
from ..engine import BuildInfo, Engine
from ..gpu.tensorrt import VARIANTS
from ..graph.graph import Graph, RewriteSite, all_graphs, all_nodes
from ..program import Host, Part, Program, StoredTestCase
from ..report.program_report import ProgramReport
from ..report.report import Report
from .attributes import plain_attributes
from .files import PathLike, explain_file, opened, replacing
from .spool import Chunk, Spool, blocks

FORMAT = 3
_MARK = "torch2engine"  # An empty first member, so that a file's kind shows in its first bytes.
_MANIFEST = "torch2engine.json"
_MANIFEST_CHECKSUM = "torch2engine.sha256"
_LARGEST_MANIFEST = 64 << 20
_MEMBER = re.compile(r"torch2engine|initial-state|(others/\d+/)?(state|engines/\d+/[a-z-]+(\.onnx)?)")
_READERS = 4


def save_program(program: Program, path: PathLike, graphs: bool = True) -> None:
    if not graphs and any(part.engine is None for each in program.kinds for part in each.parts):
        raise InputError("No engine was built, so without its graph the file would hold nothing. Leave graph= out.")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(archive)
        writer.member(_MARK, [])
        manifest = {
            "format": FORMAT,
            "written_by": __version__,
            **writer.program("", program, graphs),
            "others": [writer.program(f"others/{n}/", other, graphs) for n, other in enumerate(program.others)],
            "carried": program.state and writer.state(program.state),
            "attributes": plain_attributes(program.attributes),
            "target": program.target,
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

    def program(self, folder: str, program: Program, graphs: bool) -> dict[str, Any]:
        return {
            "report": program.report.to_dict(),
            "cuda_graphs": program.cuda_graphs,
            "layout": program.layout,
            "host": program.host and self.host(folder, program.host),
            "engines": [self.part(f"{folder}engines/{n}", part, graphs) for n, part in enumerate(program.parts)],
            "site": program.site,
            "reads": program.reads,
            "classes": program.classes,
        }

    def state(self, state: State) -> dict[str, Any]:
        initial = self.arrays("initial-state", state.initial)
        return {"argument": state.argument, "attributes": state.attributes, "initial": initial}

    def host(self, folder: str, host: Host) -> dict[str, Any]:
        return {
            "signature": host.signature.to_json(),
            "contract": host.engine_spec.to_json(),
            "on_cpu": host.on_cpu,
            "state": self.arrays(f"{folder}state", host.state),
            "shares": host.shares,
        }

    def part(self, folder: str, part: Part, with_graph: bool) -> dict[str, Any]:
        graph, engine, test_case = part.graph, part.engine, part.test_case
        if not with_graph:
            graph, test_case = replace(graph, skeleton=onnx.ModelProto(), weights={}, derivation=None), None
        return {
            "submodule": part.path,
            "signature": part.signature.to_json(),
            "contract": graph.engine_spec.to_json(),
            "graph": self.model(f"{folder}/graph.onnx", None if graph.lacks_graph else graph.skeleton),
            "derivation": self.model(f"{folder}/derivation.onnx", graph.derivation),
            "rewrites": dict(graph.rewrites),
            "rewrite_sites": graph.sites,
            "weights": self.arrays(f"{folder}/weights", graph.weights),
            "plan": engine
            and {
                "flavour": engine.variant.module,
                "version": engine.version,
                "tf32": engine.tf32,
                "refittable": engine.refittable,
                "info": engine.info.to_json(),
                "data": self.member(f"{folder}/plan", engine.stored_plan),
                "kernels": self.member(f"{folder}/kernels", engine.kernels),
            },
            "reference": test_case
            and {
                side: self.arrays(
                    f"{folder}/reference-{side}", {str(n): a for n, a in enumerate(getattr(test_case, side))}
                )
                for side in ("inputs", "outputs")
            },
        }


def load_program(path: PathLike, known: Mapping[str, Any]) -> Program:
    """`known` has the classes and values that outputs may be built from."""
    with _reading(path, known) as reader:
        return reader.program()


def read_report(path: PathLike) -> Report:
    with _reading(path, {}) as reader:
        return reader.report()


@contextmanager
def _reading(path: PathLike, known: Mapping[str, Any]) -> Iterator[_Reader]:
    with opened(path) as file:
        try:
            yield _Reader(file, known)
        except _NewerFormatError as error:
            raise LoadError(
                f"{path} has format {error}, but torch2engine {__version__} reads up to {FORMAT}. Upgrade torch2engine."
            ) from None
        except EnvironmentProblem:
            raise
        except Exception as error:  # A damaged file can cause any exception.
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
        self._members: dict[str, Chunk] = {}
        self._shared = Spool()
        self._size = file.seek(0, 2)
        if archive.getinfo(_MANIFEST).file_size > min(_LARGEST_MANIFEST, self._size):
            raise ValueError("the manifest is too large")
        text = archive.read(_MANIFEST)
        self._manifest = json.loads(text)
        if self._manifest["format"] > FORMAT:
            raise _NewerFormatError(self._manifest["format"])
        self._checksum = hashlib.sha256(text).hexdigest()
        with archive.open(_MANIFEST_CHECKSUM) as stored:
            if stored.read(65).decode() != self._checksum:
                raise ValueError("the manifest's checksum is wrong")

    def read_members(self) -> None:
        names = list(self._manifest["checksums"])
        if odd := next((name for name in names if not _MEMBER.fullmatch(name)), None):
            raise ValueError(f"it names a member {odd!r:.80}")
        # Members are stored, not compressed, so together they cannot be larger than the file.
        if sum(self._archive.getinfo(name).file_size for name in names) > self._size:
            raise ValueError("its members claim more bytes than the file has")
        # In some versions of Python, opening a member while another thread reads one finds the wrong place.
        files = [self._archive.open(name) for name in names]
        with ThreadPoolExecutor(_READERS) as pool:
            self._members = dict(zip(names, pool.map(self._read, names, files), strict=True))

    def _read(self, name: str, file: IO[bytes]) -> Chunk:
        digest = hashlib.sha256()

        def pieces() -> Iterator[bytes]:
            with file:
                for piece in blocks(file):
                    digest.update(piece)
                    yield piece

        chunk = self._spool_for(name).add(pieces())
        if digest.hexdigest() != self._manifest["checksums"][name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return chunk

    def _spool_for(self, name: str) -> Spool:
        """A spool for each large member, so that they can be read in parallel. The others share one."""
        return Spool() if self._archive.getinfo(name).file_size > 16 << 20 else self._shared

    def arrays(self, entry: Mapping[str, Any]) -> dict[str, StoredArray]:
        data, offset, arrays = self._members[entry["data"]], 0, {}
        for item in entry["arrays"]:
            if item["dtype"] not in DTYPES or not is_shape(item["shape"]) or not isinstance(item["name"], str):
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
        model = onnx.load_model_from_string(self._members[name].read())
        tensors = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]
        tensors += [attribute.t for node in all_nodes(model.graph) for attribute in node.attribute]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError(f"{name} refers to other files")
        return model

    def part(self, entry: Mapping[str, Any]) -> Part:
        derivation = entry["derivation"] and self.model(entry["derivation"])
        engine_spec = EngineSpec.from_json(entry["contract"])
        skeleton = self.model(entry["graph"]) if entry["graph"] else onnx.ModelProto()
        sites = tuple(RewriteSite(*map(str, each)) for each in entry.get("rewrite_sites", ()))
        graph = Graph(
            skeleton, self.arrays(entry["weights"]), engine_spec, derivation or None, {**entry["rewrites"]}, True, sites
        )
        engine = test_case = None
        if plan := entry["plan"]:
            stored = self._members[plan["data"]], self._members[plan["kernels"]]
            engine = Engine(
                graph,
                VARIANTS[plan["flavour"]],
                plan["version"],
                *stored,
                plan["tf32"],
                tuple(plan.get("refittable", ())),
                info=BuildInfo.from_json(plan.get("info")),
            )
        if sides := entry["reference"]:
            test_case = StoredTestCase(*(list(self.arrays(sides[side]).values()) for side in ("inputs", "outputs")))
        part = Part(entry["submodule"], Signature.from_json(entry["signature"], self._known), graph, engine, test_case)
        _require_consistent(part)
        return part

    def report(self, entry: Mapping[str, Any] | None = None) -> Report:
        report = Report.from_dict((entry or self._manifest)["report"])
        str(report)  # Raises if a field has the wrong type.
        return report

    def program(self) -> Program:
        """Formats 1 and 2 lack the keys that are read with `get`."""
        self.read_members()
        manifest, state = self._manifest, None
        if entry := manifest.get("carried"):
            state = State(entry["argument"], list(map(str, entry["attributes"])), self.arrays(entry["initial"]))
        trees = {name: structure.from_json(data, self._known) for name, data in manifest.get("attributes", {}).items()}
        whole = replace(
            self._one_program(manifest, self._checksum),
            others=[
                self._one_program(each, f"{self._checksum}/{n}") for n, each in enumerate(manifest.get("others", ()))
            ],
            state=state,
            attributes={name: structure.assemble(tree, iter(())) for name, tree in trees.items()},
            target=manifest.get("target"),
        )
        _require_whole(whole)
        return whole

    def _one_program(self, entry: Mapping[str, Any], checksum: str) -> Program:
        parts = [self.part(each) for each in entry["engines"]]
        if not parts:
            raise ValueError("it lists no engine")
        host = site = None
        if given := entry["host"]:
            call = Signature.from_json(given["signature"], self._known), EngineSpec.from_json(given["contract"])
            shares = {path: float(share) for path, share in given.get("shares", {}).items()}
            host = Host(*call, tuple(given["on_cpu"]), self.arrays(given["state"]), shares)
        if given := entry.get("site"):
            path, method = given
            site = path + "", method + ""
        program = Program(parts, self.report(entry), entry["cuda_graphs"], host, entry.get("layout"), checksum, site)
        classes = {path: str(name) for path, name in entry.get("classes", {}).items()}
        return replace(program, reads=entry.get("reads"), classes=classes)


def _require_whole(whole: Program) -> None:
    if (state := whole.state) is not None:
        results = (each.signature.result for each in whole.kinds)
        if not all(tree.kind == "sequence" and len(tree.children) == 2 for tree in results):
            raise ValueError("its results hold no state")
        if not all(state.argument in each.signature.arguments for each in whole.kinds):
            raise ValueError("its calls take no state")
    if (target := whole.target) is not None:
        str(ProgramReport.from_dict(target["report"]))
        texts = [*target["layers"].values(), *target["weights"].values()]
        for each in whole.kinds:
            if each.reads is None or each.site is None:
                raise ValueError("one of its engines belongs nowhere")
            texts += [
                *each.reads["checksums"].keys(),
                *(t for path, name in each.reads["attributes"] for t in (path, name)),
            ]
            texts += [target["layers"][each.site[0]], each.reads["role"]]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("its description of the program is malformed")


def _require_consistent(part: Part) -> None:
    graph, engine_spec, signature = part.graph, part.graph.engine_spec, part.signature
    if signature.tensor_names != [spec.name for spec in engine_spec.inputs]:
        raise ValueError("its signature and its inputs disagree")
    if len(signature.result.tensor_names) != len(engine_spec.outputs) or not isinstance(part.path, str):
        raise ValueError("its signature and its outputs disagree")
    if graph.lacks_graph:
        if part.engine is None:
            raise ValueError("it has neither a graph nor a plan")
        return
    given = {*signature.tensor_names, *graph.weights, SEED}
    wanted, made = (
        {value.name for value in side} for side in (graph.skeleton.graph.input, graph.skeleton.graph.output)
    )
    if not (given >= wanted >= set(graph.weights) and made >= {spec.name for spec in engine_spec.outputs}):
        raise ValueError("its graph and its manifest disagree")
