"""What the CPU kernels promise beyond their values: threads, processes and the cache."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhc_compile as mhc
from mhc_compile.kernels import cache_files
from mhc_compile.kernels.cpu import build, launch
from mhc_compile.kernels.spec import Spec
from tests.helpers import randomise
from tests.kernels import test_site
from tests.passes.small import IDS, Net

pytestmark = pytest.mark.skipif(test_site.DEVICE != "cpu", reason="the sites are built on the GPU")
SPEC = Spec(kernels="cpu", group=2)


def results(seed=0, tokens=515):
    torch.manual_seed(seed)
    return gradients_of(test_site.problem(SPEC, tokens, 45, torch.float32, 2))


def gradients_of(leaves):
    out = test_site.run(SPEC, leaves, 2, "fused", "layer")
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), out.detach())]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    def forget():
        monkeypatch.setattr(build, "_loaded", {})
        monkeypatch.setattr(launch, "_functions", {})

    monkeypatch.setattr(cache_files, "cache_folder", lambda: tmp_path / "cache")
    forget()
    return forget


def test_it_is_the_default():
    assert "generated for this CPU" in str(mhc.report(mhc.transform(Net())))


@given(tokens=st.integers(1, 70), width=st.integers(2, 70), variant=st.sampled_from(["mhc", "single-pass"]))
def test_any_shape(tokens, width, variant):
    test_site.check(Spec(3, variant, kernels="cpu", group=2), tokens, width, norm="rms", depth=2)


def test_the_bits_do_not_depend_on_the_threads(threads):
    threads(1)
    want = results()
    for count in 2, 5:
        threads(count)
        assert all(map(torch.equal, results(), want))


def test_python_threads_do_not_disturb_each_other():
    problems = [test_site.problem(SPEC, 200 + seed, 45, torch.float32, 2) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for got, leaves in zip(pool.map(gradients_of, problems), problems, strict=True):
            assert all(map(torch.equal, got, gradients_of(leaves)))


@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_process_runs_after_its_parent_has_used_threads(threads):
    threads(2)
    site, x = mhc.Connection(64), torch.randn(300, 256)
    want, queue = site(x)[0].tolist(), multiprocessing.get_context("fork").SimpleQueue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: queue.put(site(x)[0].tolist() == want), daemon=True
    )
    child.start()
    child.join(20)
    assert child.exitcode == 0 and queue.get()


def test_the_cache_saves_compiling_and_cannot_spoil_a_result(own_cache, tmp_path, monkeypatch):
    site, compiled, inner = mhc.Connection(8, streams=2), [], build._compile
    monkeypatch.setattr(build, "_compile", lambda kernel: compiled.append(kernel) or inner(kernel))
    want = site(x := torch.randn(5, 16))[0]
    own_cache()
    mhc.Connection(24, streams=2)(torch.randn(77, 48))
    assert torch.equal(site(x)[0], want) and len(compiled) == 1
    [file] = (tmp_path / "cache").rglob("*.o")
    for content in b"", file.read_bytes()[:-40] + bytes(40):
        file.write_bytes(content)
        own_cache()
        assert torch.equal(site(x)[0], want)
    monkeypatch.setattr(cache_files, "cache_folder", lambda: file / "cannot be made")
    own_cache()
    assert torch.equal(site(x)[0], want) and len(compiled) == 4


@pytest.mark.parametrize("wrong", [torch.empty(24, 32, device="meta"), torch.zeros(24, 16)])
def test_a_parameter_that_cannot_be_read_raises(wrong):
    site = mhc.Connection(8)
    site.phi = torch.nn.Parameter(wrong)
    with pytest.raises(ValueError, match="does not fit"):
        site(torch.randn(3, 32))


def test_eight_lanes(own_cache, monkeypatch):
    """As on a CPU without AVX-512."""
    narrow = build.host()._replace(lanes=8, registers=16)
    monkeypatch.setattr(build, "host", lambda: narrow)
    monkeypatch.setattr(launch, "_LANES", 8)
    test_site.check(Spec(5, "single-pass", kernels="cpu"), 37, 29, torch.bfloat16, norm="layer", depth=2)


@pytest.mark.parametrize("options", [{}, {"variant": "hc"}, {"variant": "single-pass"}, {"dynamic": False}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_takes_a_shorter_way_to_the_same_bits(options, dtype):
    model, seen = randomise(mhc.transform(Net().to(dtype), **options)), []
    model.blocks[1].a_mhc.register_forward_hook(lambda *call: seen.append(call[2][1].direct is not None))
    want = model(IDS)
    with torch.no_grad():
        assert torch.equal(model(IDS), want) and seen == [False, True]


@pytest.mark.parametrize("scale", [1e-7, 1e-2, 0.3])
def test_tanh_keeps_its_digits_near_zero(scale):
    leaves = test_site.problem(Spec(variant="hc"), 19, 24, torch.float32, 1)
    leaves["phi0"].data *= scale
    outputs = [test_site.run(Spec(variant="hc", kernels=name), leaves, 1, "fused", "") for name in ("cpu", "torch")]
    got, want = (torch.autograd.grad(out.square().sum(), leaves["alpha0"])[0] for out in outputs)
    assert (got - want).norm() < 1e-4 * want.norm()
