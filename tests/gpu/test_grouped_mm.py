"""Each kernel for the experts' matmuls against a loop in fp64, on the shapes that torch's own kernel refuses."""

from itertools import product
from unittest import mock

import pytest
import torch

from plait import fast_paths
from plait.fast_paths import FastPath
from plait.kernels import grouped_mm as kernels
from plait.kernels.grouped_mm import Groups, grouped_mm
from tests import emulator
from tests.support.gpu import host_syncs
from tests.support.parity import logged_warnings

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-6}
TORCH, TRITON = FastPath.TORCH_GROUPED_MM, FastPath.TRITON_GROUPED_MM


@pytest.fixture(autouse=True)
def forget_the_gpu():
    yield
    kernels._major_capability.cache_clear()
    kernels._passes_self_test.cache_clear()


def operands(sizes, m, n, dtype, is_transposed=False):
    """The rows begin at an unaligned address, and the output's gradient is column-major."""
    rows = sum(sizes)
    x = torch.randn(rows * m + 1, dtype=dtype).cuda()[1:].view(rows, m)
    w = torch.randn(len(sizes), n, m, dtype=dtype).cuda().mT
    groups = Groups(torch.tensor(sizes, device="cuda"))
    return x, w if is_transposed else w.contiguous(), torch.randn(n, rows, dtype=dtype).cuda().T, groups


def products(multiply, x, w, grad_output):
    output = multiply(x.requires_grad_(), w.requires_grad_())
    return output.detach(), *torch.autograd.grad(output, (x, w), grad_output)


def assert_right_without_a_wait(sizes, m, n, dtype, is_transposed=False):
    *inputs, groups = operands(sizes, m, n, dtype, is_transposed)
    found = []

    def run():
        found[:] = products(lambda x, w: grouped_mm(x, w, groups), *inputs)

    def loop(x, w):
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(sizes), w, strict=True)])

    assert host_syncs(run) == []
    for own, expected in zip(found, products(loop, *(each.detach().cpu().double() for each in inputs)), strict=True):
        assert own.shape == expected.shape and (own.cpu() - expected).norm() <= TOLERANCES[dtype] * expected.norm()
    assert min(m, n) <= 1 or found[2].stride() == inputs[1].stride()


def paths_of(sizes, dtype):
    """This also gets the self-test done, which waits."""
    x, w, _, groups = operands(sizes, 8, 8, dtype)
    with fast_paths.recording() as record:
        grouped_mm(x, w, groups)
    return record.ran


def assert_any_shape_is_right(dtype):
    widths = [(32, 16), (19, 4), (1, 8), (8, 0)]
    for sizes, (m, n), is_transposed in product([[0, 13, 1, 0, 6, 0], [1], [0, 0]], widths, [False, True]):
        assert_right_without_a_wait(sizes, m, n, dtype, is_transposed)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_any_widths_strides_and_groups(dtype):
    has_torchs = dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    assert paths_of([3], dtype) == {TORCH if has_torchs else TRITON}
    assert_any_shape_is_right(dtype)


@pytest.mark.emulated
@pytest.mark.parametrize(("capability", "path"), [((8, 0), TRITON), ((10, 0), TORCH), ((12, 0), TRITON)])
def test_other_gpus(capability, path):
    with mock.patch("torch.cuda.get_device_capability", lambda device=None: capability):
        assert paths_of([3], torch.bfloat16) == {path}
        assert_any_shape_is_right(torch.bfloat16)


def test_more_groups_than_torchs_kernel_takes():
    sizes = [group % 2 for group in range(1024)]
    assert paths_of(sizes, torch.bfloat16) == {TRITON}
    assert_right_without_a_wait(sizes, 8, 8, torch.bfloat16)


@pytest.mark.parametrize(
    ("sizes", "m", "n", "dtype", "is_transposed"),
    [([0, 130, 128, 0, 1], 40, 130, torch.float16, True), ([3, 0, *[1] * 8, 0], 19, 4, torch.float32, False)],
)
def test_the_triton_kernels_own_code(sizes, m, n, dtype, is_transposed, monkeypatch):
    """Triton's interpreter can't multiply bf16."""
    assert paths_of([3], dtype) == {TRITON}
    if emulator.is_on():
        monkeypatch.setattr("tests.emulator.kernels.FORMULAS", {})
    assert_right_without_a_wait(sizes, m, n, dtype, is_transposed)


@pytest.mark.emulated
def test_a_kernel_that_leaves_empty_groups_unwritten_gives_way_to_the_next(monkeypatch):
    assert kernels._major_capability(torch.device("cuda", 0)) == 9
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device=None: (10, 0))
    monkeypatch.setattr(fast_paths.state, "record", fast_paths.FastPathRecord())
    with logged_warnings() as said:
        assert paths_of([3], torch.bfloat16) == {TRITON}
    assert said == ["torch's grouped matmul is off: it differs from the stock code."]


def test_frozen_experts_keep_no_rows():
    x, w, _, groups = operands([3, 2], 8, 8, torch.bfloat16)
    output = grouped_mm(x.requires_grad_(), w, groups)  # in torch 2.11 a node's tensors go with its output
    saved = output.grad_fn.saved_tensors
    assert [each.shape for each in saved if each is not None] == [w.shape, (2,)]


@pytest.mark.emulated
def test_the_emulator_has_the_rules_of_torchs_kernel():
    def multiply(left, right, ends=(3, 16)):
        return torch.nn.functional.grouped_mm(left, right, offs=torch.tensor(ends, dtype=torch.int32, device="cuda"))

    x, w = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in [(16, 8), (2, 8, 8)])
    assert multiply(x, w, (3, 15)).isnan().any(1).tolist() == [False] * 15 + [True]
    assert [len(host_syncs(lambda own=own: multiply(x.to(own), w.to(own)))) for own in TOLERANCES] == [1, 2, 2]
    refused = {
        "multiple of 16 bytes": (x[:, :4].contiguous(), w[:, :4]),
        "unaligned group": (x.T.contiguous(), x),
        "TMA": (x[:0], w, (0, 0)),
        "1024 groups": (x.T, x, [16] * 1024),
    }
    for message, arguments in refused.items():
        with pytest.raises(AssertionError, match=message):
            multiply(*arguments)
