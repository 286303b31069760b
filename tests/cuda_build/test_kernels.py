"""What a CUDA build of torch shows without a GPU: that kernels compile, and that operators are as plait calls them."""

import pickle
from functools import partial
from itertools import product

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from plait import compat
from plait.kernels import flash, fused_attention, grouped_mm_kernel, softmax, softmax_kernel
from plait.kernels.blockwise_attention import AttentionOptions
from plait.kernels.lm_head import _addmm_in_fp32

pytestmark = pytest.mark.cuda_build

TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}
TYPES[torch.int32] = "*i32"
SHARED_MEMORY = 48 * 1024
"""What a kernel may use without asking."""


@pytest.fixture(autouse=True)
def a_cuda_build():
    assert torch.version.cuda, "This needs a CUDA build of torch. `make test-cuda-build` installs one."


def compiled(launch, capability, monkeypatch, kernel=softmax_kernel.score_rows):
    """What `launch` would run, from the very arguments that it passes."""
    found, constant_names = [], {each.name for each in kernel.params if each.is_constexpr}

    def compile_instead(*args, grid, warmup, **named):
        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        values = dict(zip(kernel.arg_names, args, strict=False)) | named
        constants = {name: value for name, value in values.items() if name in constant_names or value is None}
        pointers = {name: TYPES[value.dtype] for name, value in values.items() if isinstance(value, torch.Tensor)}
        signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
        aligned = {(place,): [["tt.divisibility", 16]] for place, name in enumerate(signature) if name in pointers}
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32)
        found.append(triton.compile(source, target=target, options=options))

    monkeypatch.setattr(kernel, "run", compile_instead)
    launch()
    return found[0]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 128256), (torch.float16, 50257), (torch.bfloat16, 97)])
def test_the_fused_loss_compiles(dtype, size, capability, monkeypatch):
    logits, targets = torch.empty(2, size, dtype=dtype), torch.zeros(2, dtype=torch.int64)
    for weights in product([None, torch.ones(2)], repeat=2):
        kernel = compiled(lambda weights=weights: softmax.score(logits, targets, *weights), capability, monkeypatch)
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY
        assert "ld.global.v4" in kernel.asm["ptx"] or size % 8, "rows that are aligned are read 16 bytes at a time"


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64128), (torch.float16, 16753)])
def test_the_fused_loss_of_a_shard_compiles(dtype, size, capability, monkeypatch):
    logits, targets, ones = torch.empty(2, size, dtype=dtype), torch.zeros(2, dtype=torch.int64), torch.ones(2)
    launches = [(partial(softmax.summarize, logits), softmax_kernel.summarize_rows)]
    for grads in [(ones, None), (None, ones), (ones, ones)]:
        launch = partial(softmax.differentiate, logits, targets, *grads, ones, grads[1])
        launches.append((launch, softmax_kernel.differentiate_rows))
    for launch, source in launches:
        kernel = compiled(launch, capability, monkeypatch, source)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY
        assert "ld.global.v4" in kernel.asm["ptx"] or size % 8


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 1536), (torch.float16, 4), (torch.float32, 1536)])
def test_the_grouped_matmuls_compile(dtype, width, capability, monkeypatch):
    x, y, w = (torch.empty(shape, dtype=dtype, device="meta") for shape in [(9, 2048), (9, width), (128, width, 2048)])
    kernels, offsets = grouped_mm_kernel, torch.zeros(128, dtype=torch.int32)
    for kernel in (
        compiled(lambda: kernels.fprop(x, w.mT, offsets), capability, monkeypatch, kernels.grouped_fprop),
        compiled(lambda: kernels.fprop(y, w, offsets), capability, monkeypatch, kernels.grouped_fprop),
        compiled(lambda: kernels.wgrad(y, x, offsets), capability, monkeypatch, kernels.grouped_wgrad),
    ):
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY
        assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32), "16 bits take tensor cores, and fp32 is exact"
        assert "cp.async" in kernel.asm["ptx"] or width == 4, "loads run ahead of the products"


def shapes(tensors):
    return [(each.shape, each.dtype) for each in tensors]


def test_attentions_operators_give_the_shapes_that_plait_tells_the_compiler():
    with FakeTensorMode():
        states = [torch.empty(512, heads, 64, device="cuda", dtype=torch.bfloat16) for heads in (4, 2, 2)]
        bounds = torch.empty(3, device="cuda", dtype=torch.int32)
        options = (bounds, bounds, 256, 256), 0.2, 5, 0.1
        expected = shapes(flash._forward_shapes(*states))
        results = compat.flash_forward(states, *options)
        assert shapes(results) == expected
        assert shapes(compat.flash_backward(results[0], results, states, *options)) == shapes(states)
    states = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in states]
    options = AttentionOptions(torch.empty(3), [0, 256, 512], 0.2)
    for kernel in (fused_attention.CUDNN, fused_attention.EFFICIENT):
        results = kernel.forward(states, options)
        assert shapes(results) == expected
        assert shapes(kernel.backward(results[0], results, states, options)) == shapes(states)


def test_cublas_has_products_of_16_bits_that_add_up_in_32():
    left = torch.empty(8, 8, dtype=torch.bfloat16, device="meta")
    assert _addmm_in_fp32(None, left, left).dtype == torch.float32
    for operator in ("aten::mm.dtype", "aten::addmm.dtype_out"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA")


def test_nccl_has_the_flight_recorder_that_the_watchdog_dumps():
    assert {"version", "pg_config"} <= pickle.loads(compat.dump_nccl_trace()).keys()
