"""trtexec's flags. Most tests stop at the options that a line gives, and build nothing."""

import json
import shlex

import onnx
import pytest

from torch2engine._build.builder import job
from torch2engine._cli import trtexec
from torch2engine._cli.main import main, parse
from torch2engine._cli.options import build_options
from torch2engine._core.graph.onnx_files import read_onnx
from torch2engine.build import BuilderConfig
from torch2engine.errors import InputError

from ..helpers import graph

MODEL = graph("g (float[n, 3] in_a, float[n, 3] in_b, int64 s) => (float[n, 3] y) { y = Add(in_a, in_b) }")
FLOATS = graph("g (float[2, 3] x, float[3, 3] w) => (float[2, 3] y) { y = MatMul(x, w) }")
QUANTIZED = graph("g (int8[3] x, float s) => (float[3] y) { y = DequantizeLinear(x, s) }")


def read(flags, model=MODEL):
    """The options of the conversion, and the notes."""
    words = ["--onnx=m.onnx", *shlex.split(flags)]
    arguments = parse(words)
    ignored = trtexec.review(arguments, words)
    options, notes = build_options(arguments, lambda: read_onnx(model))
    return options, ignored + notes


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--warmUp=500 --iterations=9 --duration=3 --avgRuns=10 --streams=2 --noDataTransfers", "bench"),
        ("--exportTimes=t.json --useSpinWait", "bench"),
        ("--loadInputs=x:x.bin --exportOutput=o.json", "--samples"),
        ("--dumpProfile --dumpLayerInfo --exportProfile=p.json", "inspect"),
        ("--tacticSources=-CUDNN,+CUBLAS --minTiming=1 --avgTiming=8", "tactics"),
    ],
)
def test_flags_that_are_ignored_get_one_note(flags, names):
    options, (note,) = read(flags)
    assert options == read("")[0]
    assert [word for word in (*(flag.split("=")[0] for flag in flags.split()), names) if word not in note] == []


@pytest.mark.parametrize("flag", ["--skipInference", "--buildOnly", "--stronglyTyped", "--useCudaGraph"])
def test_flags_without_effect_pass_silently_and_leave_verification_on(flag):
    options, notes = read(flag)
    assert (options, options["verify"], notes) == (read("")[0], True, [])


@pytest.mark.parametrize(
    ("flags", "model", "precision", "note"),
    [
        ("--int8 --fp16 --samples=a.npz", MODEL, "int8+fp16", None),
        ("--precision=fp8+fp16 --samples=a.npz", MODEL, "fp8+fp16", None),
        ("--int8 --samples=a.npz", MODEL, "int8", None),
        ("--int8 --bf16 --samples=a.npz", MODEL, "int8", "stays in float32"),
        ("--best --samples=a.npz", MODEL, "int8+fp16", None),
        ("--best", MODEL, "fp16", "--samples"),
        ("--best", QUANTIZED, "fp16", "Q/DQ nodes stay"),
        ("--int8 --fp16", QUANTIZED, "fp16", "Q/DQ nodes stay"),
        ("--int8", QUANTIZED, "int8", None),
        ("--bf16 --fp16", MODEL, "fp16", "only fp16"),
        ("--fp16 --precision=fp16", MODEL, "fp16", None),
        ("--precision=fp32", MODEL, "fp32", None),
    ],
)
def test_several_precisions(flags, model, precision, note):
    options, notes = read(flags, model)
    assert (options["precision"], [note in each for each in notes]) == (precision, [True] * bool(note))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--useDLACore=0", "DLA"),
        ("--allowGPUFallback", "DLA"),
        ("--safe", "safety runtime"),
        ("--int8 --calib=c.cache", "--samples"),
        ("--int8 --fp16", "--samples"),
        ("--precision=int8+fp16", "--samples"),
        ("--int8 --fp8", "Choose one"),
        ("--precision=fp32 --fp16", "Choose one"),
        ("--maxBatch=8", "--maxShapes"),
        ("--layerPrecisions=*:fp32", "stay in float32"),
        ("--sparsity=force", "overwrite weights"),
        ("--memPoolSize=dlaSRAM:1", "only the workspace"),
        ("--memPoolSize=workspace:1,tacticSharedMem:1", "only the workspace"),
        ("--memPoolSize=workspace:1 --workspace=2", "same limit"),
        ("--inputIOFormats=fp32:chw", "'s' as fp32:chw, but the plan has it as int64"),
        ("--inputIOFormats=fp32:chw,fp32:chw", "2 formats"),
        ("--outputIOFormats=fp16:chw", "'y' as fp16:chw"),
        ("--outputIOFormats=fp32:hwc", "linear layout"),
        ("--profile=1 --optShapes=in_a:1x3", "count up from 0"),
        ("--profile=0 --optShapes=in_a:1x3 --profile=1", "shapes after each"),
        ("--shapes=out*:1x3", "matches none"),
        ("--loadEngine=m.engine --saveEngine=n.engine", "no other file"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(flags, reason):
    with pytest.raises(InputError, match=reason):
        read(flags)


@pytest.mark.parametrize(
    "flag", ["--maxAuxStreams=2", "--builderOptimizationLevel=6", "--hardwareCompatibilityLevel=x"]
)
def test_an_unknown_flag_or_value_stops_the_command(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        read(flag)
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("size", "expected"),
    [("4096", 2**32), ("2048M", 2**31), ("0.5G", 2**29), ("2048MiB", 2**31), ("1.5", 3 << 19), ("4k", 4096), ("9B", 9)],
)
def test_the_size_of_the_workspace(size, expected):
    assert read(f"--memPoolSize=workspace:{size}")[0]["workspace"] == expected


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--builderOptimizationLevel=0", {"optimization_level": 0}),
        ("--noTF32", {"tf32": False}),
        ("--sparsity=enable", {"sparse_weights": True}),
        ("--sparsity=disable --hardwareCompatibilityLevel=none", {}),
        ("--versionCompatible", {"version_compatible": True}),
        ("--vc", {"version_compatible": True}),
        ("--hardwareCompatibilityLevel=AMPERE+", {"hardware_compatibility": "ampere+"}),
        ("--hardwareCompatibilityLevel=sameComputeCapability", {"hardware_compatibility": "sameComputeCapability"}),
        ("--timingCacheFile=t.cache", {"timing_cache": "t.cache"}),
    ],
)
def test_builder_settings(flags, settings):
    options, notes = read(flags)
    assert (options["builder_config"], notes) == (BuilderConfig(**settings), [])


def test_formats_that_the_plan_has_anyway_are_accepted():
    assert read("--inputIOFormats=fp32:chw --outputIOFormats=fp32:chw", FLOATS) == read("", FLOATS)
    assert read("--inputIOFormats=fp32:chw,fp32:chw+hwc,int64:chw") == read("")


def test_plugins_and_the_device():
    options, _ = read("--staticPlugins=a.so --dynamicPlugins=b.so --plugins=c.so --device=1")
    assert (options["plugins"], options["device"]) == (["a.so", "b.so", "c.so"], "1")


def test_several_profiles_scalars_and_wildcards():
    first = "--profile=0 --minShapes=in_*:1x3,s: --optShapes=in_*:2x3,s: --maxShapes=in_*:4x3,s:"
    options, _ = read(f"{first} --profile=1 --optShapes=in_b:9x3,in_*:8x3")
    small = ((1, 3), (2, 3), (4, 3))
    assert options["profiles"] == [
        {"in_a": small, "in_b": small, "s": ((), (), ())},
        {"in_a": ((8, 3),) * 3, "in_b": ((9, 3),) * 3},
    ]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_json(line):
        status = main([*line.split(), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return with_json


def test_a_long_line_builds_and_its_engine_is_timed(run):
    onnx.save(MODEL, "m.onnx")
    shapes = "--profile=0 --minShapes=in_*:1x3,s: --maxShapes=in_*:4x3,s: --profile=1 --optShapes=in_*:8x3"
    status, data = run(f"--onnx=m.onnx {shapes} --memPoolSize=workspace:64M --skipInference --dumpProfile")
    assert (status, data["report"]["profiles"]) == (0, [{"n": [1, 4, 4]}, {"n": [8, 8, 8]}])
    assert (data["report"]["verified_on"] is not None, "--dumpProfile" in data["notes"][0]) == (True, True)
    status, data = run("--loadEngine=m.t2e --shapes=in_*:3x3 --iterations=4 --fp16 --useCudaGraph")
    assert (status, data["calls"], data["shapes"]["in_b"]) == (0, 4, [3, 3])
    assert data["notes"][0].startswith("Ignored --fp16:")
    assert run("--onnx=m.onnx --device=99")[0] == 5
    assert run("--onnx=m.onnx --useDLACore=0")[1]["error"] == "InputError"


def test_settings_reach_every_build_and_the_cache_key(run, monkeypatch):
    jobs, real = [], job.run_in_child
    monkeypatch.setattr(
        job, "run_in_child", lambda name, request, *rest: jobs.append(request) or real(name, request, *rest)
    )
    onnx.save(graph("g (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }"), "m.onnx")
    line = "--onnx=m.onnx --no-verify --builderOptimizationLevel=1 --sparsity=enable --noTF32 -o m.t2e"
    assert run(f"{line} --saveEngine=m.engine")[0] == 0  # The raw plan is a second build, without the index guard.
    assert [(each["optimization_level"], each["sparse_weights"], each["tf32"]) for each in jobs] == [
        (1, True, False)
    ] * 2
    assert [run(each)[1]["report"]["from_cache"] for each in (line, line.replace("=1", "=2"))] == [True, False]
