"""What is written for standard TensorRT, as far as it can be tested without that."""

import _ctypes
import ctypes
import importlib
import sys
import tempfile
import types

import numpy as np
import onnx
import pytest

import torch2engine as t2e
from torch2engine import build
from torch2engine._build.builder import choice, job
from torch2engine._build.builder.log import BuildLog
from torch2engine._build.builder.worker import _Build
from torch2engine._build.rewrites.catalog import rewrites_at_build
from torch2engine._core.calls.probes import synthetic_call
from torch2engine._core.engine import BuildInfo
from torch2engine._core.gpu import cuda, tensorrt
from torch2engine._core.gpu.devices import gpu_index
from torch2engine._core.gpu.tensorrt import RTX, STANDARD
from torch2engine._core.graph.graph import Graph
from torch2engine._core.graph.onnx_files import read_onnx
from torch2engine._core.options import Options
from torch2engine._core.storage.cache import environment
from torch2engine._runtime.loaded import with_remedies
from torch2engine.build import BuilderConfig

from ..helpers import graph

RELU = graph("g (float[4] x) => (float[4] y) { y = Relu(x) }")
NATIVE = {
    "NonMaxSuppression": """g (float[1, 9, 4] b, float[1, 2, 9] s) => (int64[k, 3] y) <int64[1] most = {5}>
        { y = NonMaxSuppression(b, s, most) }""",
    "ScatterElements": """g (float[4] x, float[2] u) => (float[4] y) <int64[2] at = {-1, 3}>
        { y = ScatterElements<reduction = "add">(x, at, u) }""",
    "RoiAlign": """g (float[1, 2, 8, 8] x, float[1, 4] b) => (float[1, 2, 1, 1] y) <int64[1] image = {0}>
        { y = RoiAlign(x, b, image) }""",
    "DeformConv": """g (float[1, 1, 3, 3] x, float[1, 1, 2, 2] w, float[1, 8, 2, 2] at) => (float[1, 1, 2, 2] y)
        { y = DeformConv(x, w, at) }""",
    "NonZero": "g (bool[5] x) => (int64[1, k] y) { y = NonZero(x) }",
}
SKIPPED = "Error Code: 9: Skipping tactic 0x0000000000000000 due to exception condition x violated"


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    for variable in (tensorrt.VARIANT_VARIABLE, tensorrt.NATIVE_LAYERS_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def trt():
    return choice.choose_variant(gpu_index(None)).load()


def test_failed_tactics_do_not_count_once_there_is_a_plan_but_a_broken_profile_does(trt):
    log = BuildLog(trt)
    for severity, text in (("ERROR", SKIPPED), ("ERROR", "no kernel"), ("WARNING", "a cast"), ("INFO", "done")):
        log.logger.log(getattr(trt.ILogger, severity), text)
    assert log.reasons() == ["no kernel", SKIPPED]
    log.logger.log(trt.ILogger.WARNING, "The profile is not self-consistent")
    log.forget_failed_tactics()
    assert log.reasons() == ["The profile is not self-consistent"]


def rewritten(text, variant):
    model = read_onnx(graph(text))
    calls = [synthetic_call(model.engine_spec, {})]
    return build.rewritten(model, variant, build.rewriting_for(model, calls, Options()))


@pytest.mark.parametrize("operator", NATIVE)
def test_both_variants_get_the_same_rewrites_unless_native_layers_are_asked_for(operator, monkeypatch):
    standard, rtx = (rewritten(NATIVE[operator], variant) for variant in (STANDARD, RTX))
    assert standard.rewrites
    assert standard.skeleton == rtx.skeleton
    monkeypatch.setenv("TORCH2ENGINE_NATIVE_LAYERS", "1")
    native = rewritten(NATIVE[operator], STANDARD)
    assert (native.operators - {"Constant"}, native.rewrites) == ({operator}, {})
    assert rewritten(NATIVE[operator], RTX).skeleton == rtx.skeleton


def test_both_variants_are_kept_from_racing(monkeypatch):
    names = [each.name for each in rewrites_at_build(STANDARD)]
    assert names == ["unfused_result", "unfused_gate", "unfused_operands"]
    monkeypatch.setenv("TORCH2ENGINE_NATIVE_LAYERS", "1")
    assert [len(rewrites_at_build(variant)) for variant in (STANDARD, RTX)] == [0, 3]
    monkeypatch.setenv("TORCH2ENGINE_NATIVE_LAYERS", "yes")
    with pytest.raises(t2e.InputError, match="must be 0 or 1"):
        rewrites_at_build(STANDARD)


def test_the_default_sampling_ratio_is_written_out_for_the_plugin():
    (node,) = read_onnx(graph(NATIVE["RoiAlign"].replace("Align(", 'Align<mode = "max">('))).skeleton.graph.node[-1:]
    assert onnx.helper.get_node_attr_value(node, "sampling_ratio") == 0


@pytest.mark.skipif(not hasattr(_ctypes, "__file__"), reason="needs some shared library")
def test_a_plugin_library_is_loaded_once_in_a_process(trt, tmp_path, monkeypatch):
    loaded, real, logger = [], ctypes.CDLL, trt.Logger()
    monkeypatch.setattr(tensorrt, "_loaded_plugins", set())
    monkeypatch.setattr(ctypes, "CDLL", lambda path, mode: loaded.append(path) or real(path, mode))
    (tmp_path / "link.so").symlink_to(_ctypes.__file__)
    for path in (_ctypes.__file__, _ctypes.__file__, str(tmp_path / "link.so")):
        tensorrt.load_plugins(trt, logger, [path])
    assert loaded == [_ctypes.__file__]
    for _ in range(2):  # A failure is not remembered as a success.
        with pytest.raises(t2e.EnvironmentProblem, match="does not load"):
            tensorrt.load_plugins(trt, logger, [str(tmp_path / "none.so")])


@pytest.mark.skipif(not hasattr(_ctypes, "__file__"), reason="needs some shared library")
def test_an_engine_knows_the_names_of_its_plugin_libraries(tmp_path):
    (tmp_path / "libacme.so").symlink_to(_ctypes.__file__)
    gpu = gpu_index(None)
    settings = job.Settings(choice.choose_variant(gpu), gpu, plugins=(str(tmp_path / "libacme.so"),))
    info = build.compile_graph(read_onnx(RELU), settings, [[np.ones(4, "f")]]).info
    assert (info.plugins, info.gpu) == (("libacme.so",), "" if gpu is None else cuda.describe(gpu))
    assert BuildInfo.from_json(info.to_json()) == info
    assert "['libacme.so']. Pass their paths in plugins=" in with_remedies("No creator.", info.plugins, ["/b.so"])
    assert with_remedies("No creator.", info.plugins, ["/lib/libacme.so"]) == "No creator."


def test_a_plan_with_host_code_is_refused_with_the_switch_that_allows_it():
    assert "TORCH2ENGINE_ALLOW_HOST_CODE=1" in with_remedies("Cannot deserialize engine: getEngineHostCodeAllowed()")


def test_a_temporary_folder_with_accents_and_external_weights(tmp_path, monkeypatch):
    (tmp_path / "Zoë Núñez").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "Zoë Núñez"))
    monkeypatch.setattr(Graph, "write", lambda self, path, external, write=Graph.write: write(self, path, True))
    model, weights = graph("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }"), np.random.rand(64, 64)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype("f"), "w"))
    assert len(t2e.build_engine(model).plan) > 64 * 64 * 4


def test_a_release_that_cannot_run_engines_is_named_as_too_old(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", types.SimpleNamespace(__version__="8.6.1", ICudaEngine=object))
    with pytest.raises(t2e.EnvironmentProblem, match=r"8\.6\.1 is too old.*10\.8"):
        STANDARD.load_supported()


@pytest.mark.parametrize(("driver", "extra"), [("12.4", "tensorrt-cu12"), ("13.0", "tensorrt"), (None, "tensorrt")])
def test_the_extra_to_install_suits_the_driver(monkeypatch, driver, extra):
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    assert STANDARD.install_hint == f'pip install "torch2engine[{extra}]"'


def test_the_user_chooses_the_variant(monkeypatch):
    if importlib.util.find_spec("tensorrt") or not RTX.installed:
        pytest.skip("is for a machine with only TensorRT-RTX")
    monkeypatch.setenv("TORCH2ENGINE_TENSORRT", "RTX")
    assert choice.choose_variant(gpu_index(None)) is RTX
    monkeypatch.setenv("TORCH2ENGINE_TENSORRT", "standard")
    with pytest.raises(t2e.EnvironmentProblem, match=r"chooses TensorRT, .*not installed.*torch2engine\[tensorrt"):
        t2e.build_engine(RELU)
    monkeypatch.setenv("TORCH2ENGINE_TENSORRT", "10")
    with pytest.raises(t2e.InputError, match="standard or rtx"):
        t2e.build_engine(RELU)


def test_settings_reach_tensorrts_own_config(trt):
    settings = {"workspace": None, "tf32": True, "optimization_level": 0, "hardware_compatibility": None}
    worker = _Build(trt, {**settings, "sparse_weights": True, "version_compatible": True, "verbose": False}, None)
    builder = trt.Builder(worker.logger)
    worker.configure(config := builder.create_builder_config())
    flags = (trt.BuilderFlag.SPARSE_WEIGHTS, trt.BuilderFlag.VERSION_COMPATIBLE)
    assert (config.builder_optimization_level, [config.get_flag(flag) for flag in flags]) == (0, [True, True])


@pytest.mark.parametrize("settings", [{"version_compatible": True}, {"hardware_compatibility": "ampere+"}])
def test_rtx_refuses_the_settings_that_it_would_ignore_or_fail_on(settings):
    options = Options(builder_config=BuilderConfig(**settings))
    assert build.settings_for(STANDARD, None, options).config == options.builder_config
    with pytest.raises(t2e.EnvironmentProblem, match="TensorRT-RTX has no .* compatibility"):
        build.settings_for(RTX, None, options)


def test_the_timing_cache_can_be_named(tmp_path):
    def timings(variant, path):
        return build.settings_for(variant, None, Options(builder_config=BuilderConfig(timing_cache=path)))

    assert timings(STANDARD, tmp_path / "t.cache").timings == tmp_path / "t.cache"
    with pytest.warns(t2e.ConversionWarning, match="times no kernels"):
        timings(RTX, tmp_path / "t.cache")
    with pytest.raises(t2e.InputError, match="folder does not exist"):
        timings(STANDARD, tmp_path / "no/t.cache")


def test_without_tf32_rtx_splits_its_products():
    model = read_onnx(graph("g (float[2, 3] x, float[3, 3] w) => (float[2, 3] y) { y = MatMul(x, w) }"))
    options = Options(builder_config=BuilderConfig(tf32=False))
    finished = build.finished(model, RTX, [synthetic_call(model.engine_spec, {})], options, tf32=True)
    assert "split_products" in finished.rewrites


@pytest.mark.parametrize("bad", [{"optimization_level": 6}, {"tf32": 0}, {"hardware_compatibility": "all"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(t2e.InputError, match=f"{next(iter(bad))}="):
        BuilderConfig(**bad)


def test_a_saved_file_keeps_the_settings_for_its_raw_plan(tmp_path):
    model = graph("g (float[4] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }")
    fast = t2e.convert(model, builder_config=t2e.BuilderConfig(optimization_level=1), simplify=False, verify=False)
    fast.save(tmp_path / "m.t2e")
    (engine,) = t2e.load(tmp_path / "m.t2e").engines
    assert engine.info == fast.engines[0].info
    assert (engine.unguarded is engine, engine.unguarded.info.config.optimization_level) == (False, 1)


def test_native_layers_are_part_of_the_cache_key(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", types.SimpleNamespace(__version__="10.8"))
    default = environment(STANDARD, None)
    monkeypatch.setenv("TORCH2ENGINE_NATIVE_LAYERS", "1")
    assert environment(STANDARD, None) != default
