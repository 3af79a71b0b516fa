import os
import shutil
import signal

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("T2E_EXAMPLES", "3")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["TORCH2ENGINE_KEEP_SLOW_ENGINES"] = "1"  # The tests are of engines, however slow they are at these sizes.
# A shell starts its background jobs with Ctrl-C ignored, and the tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _not_the_users_cache(tmp_path_factory):
    os.environ["TORCH2ENGINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TORCH2ENGINE_CACHE", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("no_gpu") and torch.cuda.is_available():
        pytest.skip("tests what happens on a machine with no GPU")
    torch.manual_seed(0)
