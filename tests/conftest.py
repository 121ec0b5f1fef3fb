import os
from functools import partial

import pytest
import torch
from hypothesis import settings

# Must be set before anything imports Triton.
if not torch.cuda.is_available() and "MHC_ON_MOCK" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure():
    from torch._dynamo import list_backends, register_backend

    from mhc_compile.passes.backend import compile_graph

    if "mhc" not in list_backends():  # the entry point comes with an install, which a bare GPU machine lacks
        register_backend(compile_graph, "mhc")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def no_tuned_tiles(tmp_path_factory):
    from mhc_compile.kernels.triton import tuned

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuned, "cache_folder", partial(tmp_path_factory.getbasetemp().joinpath, "tiles"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
