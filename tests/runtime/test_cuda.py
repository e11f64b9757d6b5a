"""The code that talks to NVIDIA's driver: against a stand-in for it everywhere, and against PyTorch on a card."""

import gc
import sys

import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.backends.gpu import program
from bitlathe.backends.gpu.program import device_of
from bitlathe.cli.evaluate import batcher_of
from bitlathe.errors import DeviceError, DeviceMemoryError, TargetError
from bitlathe.formats.elements import bfloat16
from bitlathe.frontends import autograd  # noqa: F401  It needs PyTorch itself, whose name a stand-in takes below.
from bitlathe.frontends.arrays import NATIVE_TYPES
from bitlathe.frontends.dlpack import on_gpu
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.progress import silent
from bitlathe.runtime import device as devices
from bitlathe.sim.ptx import EmulationError, parse
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.gpus import CARD_TARGETS, card_targets
from tests.support.small_models import CONFIG, DESCRIPTION, write_folder

pytest.importorskip("cuda.bindings")
from tests.support.fake_cuda import HAS_DRIVER, CuPy, Library, Mode, Torch, forget_cards, forget_programs

N, K = 40, 128
without_a_driver = pytest.mark.skipif(HAS_DRIVER, reason="this machine has NVIDIA's driver")


@pytest.fixture
def torch_like(fake, monkeypatch):
    """On a side stream."""
    monkeypatch.setitem(sys.modules, "torch", library := Torch(fake))
    library.stream = fake.new_stream()
    return library


@pytest.fixture
def weight():
    return bl.quantize(normal(N, K, seed=1), "int4_g128")


def half(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float16)


def assert_close(result, expected, tolerance=2e-3):
    assert result.shape == expected.shape
    assert np.linalg.norm(result.astype(np.float64) - expected) <= tolerance * np.linalg.norm(expected)


def assert_product(result, x, weight, bias=0, tolerance=2e-3):
    assert_close(result, x.astype(np.float64) @ weight.dequantize().T + bias, tolerance)


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)])
def test_numpy_arrays_go_to_the_card_and_back(fake, weight, capability):
    fake.capabilities, x, bias = [capability], half(3, 2 * K)[:, K:], normal(N)
    assert_product(bl.linear(x, weight, bias, target="cuda"), x, weight, bias)
    assert fake.launches
    assert not fake.contexts and fake.mode == Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


def test_a_large_tile_gets_its_tensor_map_and_its_shared_memory(fake):
    x, weight = half(128, 256), bl.quantize(normal(256, 256), "f16")
    assert_product(bl.linear(x, weight, target="cuda"), x, weight)
    assert "cuTensorMapEncodeTiled" in fake.calls
    assert max(getattr(each, "shared", 0) for each in fake.handles.values()) > 48 << 10


@pytest.mark.parametrize(("name", "kind"), [("torch", Torch), ("cupy", CuPy), ("another", Library)])
def test_views_are_read_where_they_lie_after_the_work_that_makes_them(fake, monkeypatch, weight, name, kind):
    monkeypatch.setitem(sys.modules, name, library := kind(fake))
    library.stream = fake.new_stream()
    x, bias = half(7, 2 * K + 1), half(2 * N, seed=2)
    on_card = library.array(x).viewed(lambda a: a[:0:-2, 1::2]), library.array(bias).viewed(lambda a: a[1::2])
    y = bl.linear(on_card[0], weight, on_card[1])
    assert type(y) is kind.Array
    assert_product(y.get(), x[:0:-2, 1::2], weight, bias[1::2])
    assert on_gpu(on_card[0], "x", 0, NATIVE_TYPES).strides == x[:0:-2, 1::2].strides
    assert set(fake.launches) == {0 if kind is Library else library.stream}


def test_einsum_of_transposed_bf16_and_of_nothing(torch_like):
    a, b = normal(24, 5).astype(bfloat16()), normal(24, 9, seed=1).astype(bfloat16())
    y = bl.einsum("ik,kj", torch_like.array(a).viewed(np.transpose), torch_like.array(b))
    assert y.dtype == bfloat16()
    assert_close(y.get(), a.T.astype(np.float64) @ b.astype(np.float64), 1e-2)
    assert np.array_equal(bl.einsum("ik->i", torch_like.array(normal(3, 0))).get(), np.zeros(3))


@pytest.mark.parametrize(("name", "kind"), [("torch", Torch), ("cupy", CuPy)])
def test_arrays_need_not_be_on_the_current_card(fake, monkeypatch, weight, name, kind):
    monkeypatch.setitem(sys.modules, name, library := kind(fake))
    library.stream, x = fake.new_stream(card=1), half(2, K)
    y = bl.linear(library.array(x, device=1), weight)
    assert (y.card, library.card) == (1, 0)
    assert_product(y.get(), x, weight)


@pytest.mark.parametrize(("name", "kind"), [("torch", Torch), ("cupy", CuPy)])
def test_any_number_of_weights_replay_with_new_arrays(fake, monkeypatch, name, kind):
    monkeypatch.setitem(sys.modules, name, library := kind(fake))
    library.stream, weights = fake.new_stream(), [bl.quantize(normal(N, K, seed=n), "int4_g128") for n in range(40)]
    with monkeypatch.context() as unseen:
        unseen.setattr("bitlathe.sim.ptx.launch", lambda *arguments, overlaps: None)
        for weight in weights:
            bl.linear(library.array(half(1, 2, K)), weight, library.array(half(N)))
        fake.finish(library.stream)
    library.stream, exported, first = fake.new_stream(), len(library.exported), len(fake.calls)
    for seed in (0, 17, 39):
        x, bias = half(1, 2, K, seed=seed), half(N, seed=seed)
        y = bl.linear(library.array(x), weights[seed], library.array(bias))
        assert_product(y.get(), x, weights[seed], bias)
    assert len(library.exported) == exported and fake.launches[-1] == library.stream
    assert not [name for name in fake.calls[first:] if "Mem" in name or "Synchronize" in name or "TensorMap" in name]


def test_a_call_is_replayed_only_for_arrays_of_the_same_form_and_while_its_memory_lasts(torch_like, weight):
    x = half(64, 2 * K)
    views = [np.s_[:2, :K], np.s_[2:4, K:], np.s_[:2, ::2], np.s_[:, :K], np.s_[4:6, :K], np.s_[6:8, :K]]
    for view in views:
        assert_product(bl.linear(torch_like.array(x).viewed(lambda a, at=view: a[at]), weight).get(), x[view], weight)
    narrow = x[:2, :K].astype(bfloat16())
    assert_product(bl.linear(torch_like.array(narrow), weight).get(), narrow, weight, tolerance=1e-2)
    forget_programs()
    assert_product(bl.linear(torch_like.array(x).viewed(lambda a: a[:2, :K]), weight).get(), x[:2, :K], weight)


@pytest.mark.parametrize(("name", "kind"), [("torch", Torch), ("cupy", CuPy)])
def test_a_call_on_aligned_arrays_is_not_replayed_on_unaligned_ones(fake, monkeypatch, name, kind):
    monkeypatch.setitem(sys.modules, name, library := kind(fake))
    product, x = lang.function(lambda a: a @ a), half(K * K + 1)
    for view in (lambda a: a[:-1].reshape(K, K), lambda a: a[1:].reshape(K, K)):
        assert_close(product(library.array(x).viewed(view)).get(), view(x).astype(np.float64) @ view(x))


@pytest.mark.parametrize(("capability", "has_dependent_launch"), [((8, 9), False), ((9, 0), True)])
def test_one_graph_serves_every_size_and_address(fake, monkeypatch, capability, has_dependent_launch):
    """The rows take other kernels, tensor maps and temporaries. No launch is waited for until all have been made."""
    monkeypatch.setattr(program, "_WORTH_A_GRAPH", 2)
    monkeypatch.setitem(sys.modules, "torch", library := Torch(fake))
    fake.capabilities, weight = [capability], bl.quantize(normal(N, K), "int4_g128")
    inputs = [half(rows, K, seed=seed) for seed, rows in enumerate((3, 3, 20, 2, 3))]
    results = [bl.linear(library.array(x), weight) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_product(y.get(), x, weight)
    assert (fake.calls.count("cuGraphInstantiate"), fake.calls.count("cuGraphLaunch")) == (1, 4)
    assert fake.overlapped == [False, has_dependent_launch] * 5

    x, other, library.next_result = library.array(inputs[0]), library.array(inputs[1]), results[0]
    for given, updates in ((x, 2), (x, 0), (other, 1)):
        first = len(fake.calls)
        y = bl.linear(given, weight)
        assert fake.calls[first:].count("cuGraphExecKernelNodeSetParams") == updates
    assert_product(y.get(), inputs[1], weight)


def test_a_kernel_that_does_not_wait_for_the_one_ahead_is_caught(fake, monkeypatch):
    monkeypatch.setattr("tests.support.fake_cuda._parse", lambda text: parse(text.replace("griddepcontrol.wait;", "")))
    with pytest.raises(EmulationError, match=r"before griddepcontrol\.wait"):
        bl.linear(half(2, K), bl.quantize(normal(N, K), "int4_g128"), target="cuda")


def test_a_call_follows_one_on_another_stream_whose_temporaries_it_shares(fake, torch_like, weight):
    first = bl.linear(torch_like.array(half(2, K)), weight)
    torch_like.stream = fake.new_stream()
    second = bl.linear(torch_like.array(half(2, K, seed=3)), weight)
    assert_product(second.get(), half(2, K, seed=3), weight)
    assert_product(first.get(), half(2, K), weight)  # Nothing else has waited for its stream.


def test_memory_is_freed_but_not_before_the_work_that_uses_it(fake, torch_like, weight):
    y = bl.linear(torch_like.array(half(2, K)), bl.quantize(weight.dequantize(), "f16"))
    forget_programs()
    with device_of(find_target("cuda")).current(0):
        assert not fake.allocations
    assert_product(y.get(), half(2, K), weight)


def test_the_callers_capture_needs_a_warm_up_and_outlives_the_program(fake, torch_like, weight):
    x, stream = torch_like.array(half(2, K)), torch_like.stream
    with fake.capture(stream) as graph, pytest.raises(DeviceError, match="Make the same call once before"):
        bl.linear(x, weight)
    assert not graph
    bl.linear(x, weight)
    with fake.capture(stream) as graph:
        y = bl.linear(x, weight)
    forget_programs()
    bl.linear(torch_like.array(half(3, K)), weight)  # It frees whatever was let go.
    x.set(values := half(2, K, seed=4))
    fake.replay(graph, stream)
    assert_product(y.get(), values, weight)


def test_calls_on_the_branches_of_a_capture_are_kept_in_order(fake, torch_like, weight):
    x, fork = torch_like.array(half(2, K)), fake.new_stream()
    bl.linear(x, weight)
    with fake.capture(torch_like.stream, fork) as graph:
        bl.linear(x, weight)
        torch_like.stream = fork
        bl.linear(x, weight)
    assert graph[-1].after == set(graph[:-1])


def test_a_first_call_does_not_spoil_a_capture_on_another_stream(fake, torch_like, weight):
    with fake.capture(fake.new_stream()):
        y = bl.linear(torch_like.array(half(2, K)), weight)
    assert_product(y.get(), half(2, K), weight)


def test_a_model_gives_the_cpus_logits_and_replays_its_steps(fake, tmp_path):
    folder = write_folder(tmp_path)
    model, reference = bl.LLM(folder, target="cuda"), bl.LLM(folder)
    assert_close(model.logits([5]), reference.logits([5]), 1e-2)
    assert_close(model.logits([9]), reference.logits([9]), 1e-2)
    assert fake.calls.count("cuGraphLaunch") == 1 and "cuGraphExecKernelNodeSetParams" not in fake.calls
    assert_close(model.logits([7, 3]), reference.logits([7, 3]), 1e-2)
    assert_close(model.logits([4]), reference.logits([4]), 1e-2)
    assert (fake.calls.count("cuGraphInstantiate"), fake.calls.count("cuGraphLaunch")) == (1, 3)


def test_the_cache_is_sized_from_the_cards_free_memory(fake, tmp_path):
    folder = write_folder(
        tmp_path, description=DESCRIPTION | {"config.json": CONFIG | {"max_position_embeddings": 4096}}
    )
    page = 2 * 32 * 32 * 4

    def pages(capacity, **options):
        gc.collect()
        fake.capacity = capacity
        return bl.LLM(folder, target="cuda", **options)._engine.load().runner.pools[0].total

    assert 16 << 20 < pages(48 << 20) * page < 24 << 20
    assert pages(1 << 30) == 64 * 4096 // 32
    with pytest.raises(DeviceMemoryError, match=r"would take 52,428,800 bytes.*Lower cache_bytes"):
        pages(48 << 20, cache_bytes=50 << 20)
    with pytest.raises(DeviceMemoryError, match=r"no room on the GPU for a KV cache.*--weights int4_g128"):
        pages(1 << 20)
    with pytest.raises(DeviceMemoryError, match=r"weights take [\d,]+ bytes.*--weights int4_g128"):
        pages(10_000)


def test_eval_scores_a_calibrated_model_on_the_card_that_was_named(fake, tmp_path):
    (text := tmp_path / "text.txt").write_text("bits")
    engine = Engine(write_folder(tmp_path / "model"), Precision(), "cuda:1")
    with batcher_of(str(tmp_path / "model"), engine, Precision.parse("int4_g32"), text, silent) as batcher:
        assert batcher.runner.net.target.device == 1


def test_every_failing_call_is_an_error_and_the_next_call_works(fake, monkeypatch):
    monkeypatch.setattr("bitlathe.sim.ptx.launch", lambda *arguments, overlaps: None)  # Only the calls matter here.
    monkeypatch.setattr(program, "overwritten", lambda graph: ())  # So no kernel writes the result.
    monkeypatch.setattr(program, "_WORTH_A_GRAPH", 2)
    x, weight = half(128, 256), bl.quantize(normal(256, 256), "f16")

    def call_and_let_go():
        for rows in (128, 128, 127):
            bl.linear(x[:rows], weight, target="cuda")
        forget_programs()
        with device_of(find_target("cuda")).current(0):
            pass

    call_and_let_go()
    firsts = {name: fake.calls.index(name) for name in fake.calls}
    assert {
        "cuTensorMapEncodeTiled",
        "cuGraphExecKernelNodeSetParams",
        "cuMemFree",
        "cuGraphExecDestroy",
    } <= firsts.keys()
    for name, place in firsts.items():
        forget_cards()
        fake.calls, fake.contexts, fake.failures = [], [], {place: "UNKNOWN"}
        with pytest.raises(bl.BitlatheError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
            call_and_let_go()
        assert not fake.contexts or name == "cuCtxPopCurrent"
        bl.linear(x, weight, target="cuda")


def test_a_graph_whose_update_failed_halfway_is_updated_whole(fake, monkeypatch, torch_like, weight):
    monkeypatch.setattr(program, "_WORTH_A_GRAPH", 2)
    x, other = torch_like.array(half(2, K)), torch_like.array(half(2, K, seed=1))
    *_, kept = (bl.linear(x, weight) for _ in range(3))
    first = len(fake.calls)
    fake.failures = {first + 5: "UNKNOWN"}  # After four calls that enter the stream, and one update.
    with pytest.raises(DeviceError, match="cuGraphExecKernelNodeSetParams failed"):
        bl.linear(other, weight)
    assert fake.calls[first:].count("cuGraphExecKernelNodeSetParams") == 2
    torch_like.next_result = kept
    assert_product(bl.linear(x, weight).get(), half(2, K), weight)


def test_a_kernel_that_the_driver_refuses_comes_with_its_reason(fake, weight):
    find_target("cuda")
    fake.capabilities = [(8, 0)]
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_INVALID_PTX\. ptxas fatal .* assumed$"):
        bl.linear(half(2, K), weight, target="cuda")


def test_exhausted_memory_leaks_nothing_and_a_smaller_call_works(fake, weight):
    x = half(1000, K)
    bl.linear(x[:0], weight, target="cuda")
    planes = {plane.address for plane in next(iter(weight._on_devices.values()))}
    fake.capacity = sum(fake.allocations.values()) + x.nbytes * 3  # x and the result have room to grow. No temporaries.
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        bl.linear(x, weight, target="cuda")
    assert fake.allocations.keys() == planes
    assert_product(bl.linear(x[:2], weight, target="cuda"), x[:2], weight)


@pytest.mark.parametrize(
    ("machine", "target", "message"),
    [
        ({"version": 12020}, "cuda", r"driver is for CUDA 12\.2\. Update it"),
        ({"capabilities": []}, "cuda", "CUDA_ERROR_NO_DEVICE. Check nvidia-smi"),
        ({"capabilities": [(7, 5)]}, "cuda", r"capability 7\.5, but Bitlathe needs 8\.0"),
        ({"capabilities": [(8, 9)]}, "sm_90a", "cannot run code for sm_90a. Use cuda, sm_89, sm_86 or sm_80"),
        ({"capabilities": [(10, 0)]}, "sm_90a", "cannot run code for sm_90a"),
        ({}, "cuda:2", "there is no GPU 2: the driver has 2"),
    ],
)
def test_a_machine_that_will_not_do_says_why(fake, weight, machine, target, message):
    vars(fake).update(machine)
    with pytest.raises(TargetError, match=message):
        bl.linear(half(2, K), weight, target=target)


def test_missing_bindings_are_named(fake, monkeypatch, weight):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(TargetError, match="needs the cuda-bindings package"):
        bl.linear(half(2, K), weight, target="cuda")


@without_a_driver
def test_a_missing_driver_is_named(weight):
    with pytest.raises(TargetError, match="there is no NVIDIA driver"):
        bl.linear(half(2, K), weight, target="cuda")


def test_arrays_that_cannot_be_used_say_why(fake, torch_like, monkeypatch, weight):
    x = torch_like.array(half(2, K))
    with pytest.raises(DeviceError, match="x is on cuda:0, bias is on cuda:1"):
        bl.linear(x, weight, torch_like.array(half(N), device=1))
    with pytest.raises(DeviceError, match="x is on cuda:0, bias is on the CPU"):
        bl.linear(x, weight, half(N))
    with pytest.raises(TargetError, match="the arrays are on cuda:0, but the target is cuda:1"):
        bl.linear(x, weight, target="cuda:1")
    with pytest.raises(bl.BitlatheError, match="x holds int32"):
        bl.linear(torch_like.array(np.ones((2, K), np.int32)), weight)
    monkeypatch.delattr(Library.Array, "__array_namespace__")
    with pytest.raises(bl.BitlatheError, match="no way to make a result of type GpuArray"):
        bl.linear(Library(fake).array(half(2, K)), weight)


def test_the_tests_find_every_target_of_a_card(fake):
    assert card_targets() == ["sm_80", "sm_86", "sm_89", "sm_90a"]


# The real thing.


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def to_host(tensor):
    return tensor.detach().float().cpu().numpy()


def keep_busy(torch):
    """So that work which does not wait for the current stream runs too soon."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, *CARD_TARGETS])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_views_of_torch_tensors(torch, weight, dtype, target):
    whole = torch.from_numpy(normal(2 * K + 1, 2 * K + 1)).to("cuda", getattr(torch, dtype)).requires_grad_()
    bias = whole[0, 1 : 2 * N : 2]
    for x in (whole[3:8, 1::2], whole.T[:130, 1 : K + 1], whole[1, :K].expand(2, 3, K), whole[:0, :K]):
        y = bl.linear(x, weight, bias, target=target)
        assert (y.device, y.dtype) == (x.device, x.dtype)
        assert_product(to_host(y), to_host(x), weight, to_host(bias), 1e-2)
    a, b = whole[1:20, 3:50], whole[5:70:2, :47]
    assert_close(to_host(bl.einsum("ik,jk", a, b, target=target)), to_host(a) @ to_host(b).T, 1e-2)


@pytest.mark.gpu
def test_side_streams_of_torch(torch, weight):
    values = [torch.from_numpy(half(4, K, seed=seed)).cuda() for seed in range(6)]
    inputs, streams, results = [torch.zeros_like(x) for x in values], [torch.cuda.Stream(), torch.cuda.Stream()], []
    bl.linear(values[0], weight)
    torch.cuda.synchronize()
    for number, (x, value) in enumerate(zip(inputs, values, strict=True)):
        with torch.cuda.stream(streams[number % 2]):
            keep_busy(torch)
            results.append(bl.linear(x.copy_(value), weight).clone())
    torch.cuda.synchronize()
    for y, value in zip(results, values, strict=True):
        assert_product(to_host(y), to_host(value), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 200])
def test_a_graph_of_torchs(torch, weight, rows):
    x, graph = torch.from_numpy(half(rows, K)).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(DeviceError, match="Make the same call once before"):
        bl.linear(x + 1, weight)
    for _ in range(3):  # PyTorch's pool gives the same memory again, so these come to be replayed.
        assert_product(to_host(bl.linear(x, weight)), to_host(x), weight)
    with torch.cuda.graph(graph):
        y = bl.linear(x, weight)
    forget_programs()
    bl.linear(x, weight)
    for seed in (1, 2):
        x.copy_(torch.from_numpy(half(rows, K, seed=seed)))
        graph.replay()
        assert_product(to_host(y), to_host(x), weight)


@pytest.mark.gpu
def test_errors_on_a_card(torch, weight):
    x = torch.from_numpy(half(2, K)).cuda()
    with pytest.raises(DeviceError, match="x is on cuda:0, bias is on the CPU"):
        bl.linear(x, weight, torch.zeros(N))
    wide = bl.quantize(normal(1, 1 << 16), "int4_g128")
    with pytest.raises(DeviceMemoryError):  # The rows share their memory, but their temporary takes 512 GiB.
        bl.linear(x[:1, :1].expand(1 << 22, 1 << 16), wide)
    assert_product(to_host(bl.linear(x, weight)), to_host(x), weight)


@pytest.mark.gpu
def test_views_of_cupy_arrays_on_a_side_stream(weight):
    cupy, x = pytest.importorskip("cupy"), half(7, 2 * K + 1)
    with cupy.cuda.Stream(non_blocking=True):
        y = bl.linear(cupy.asarray(x)[:0:-2, 1::2], weight)
        assert isinstance(y, cupy.ndarray)
        assert_product(y.get(), x[:0:-2, 1::2], weight)


def test_a_kernel_that_nothing_holds_is_unloaded(fake, monkeypatch):
    monkeypatch.setattr(devices, "_REMEMBERED", 1)
    for n in (11, 12, 13, 14, 11):
        np.testing.assert_array_equal(bl.einsum("ij->ji", x := normal(2, n), target="cuda"), x.T)
        forget_programs()
    assert fake.calls.count("cuModuleLoadDataEx") - fake.calls.count("cuModuleUnload") == 2
