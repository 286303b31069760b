"""torch's `grouped_mm` on CUDA, with the rules of its CUTLASS kernel, and what plait's Triton kernels compute."""

from itertools import pairwise

import torch

from tests.emulator.runtime import host_view


def _is_row_major(matrix):
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    assert matrix.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes"
    is_transposed = row_stride == 1 and column_stride >= max(1, rows)
    assert is_transposed or (column_stride == 1 and row_stride >= max(1, columns)), "Invalid strides/sizes"
    strides = [*matrix.stride()[:-2], column_stride if is_transposed else row_stride]
    assert all(stride * matrix.itemsize % 16 == 0 for stride in strides), "strides should be multiple of 16 bytes"
    return not is_transposed


def torch_grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """The forms 2D x 3D and 2D x 2D. Rows past the last offset stay unwritten, and so do Blackwell's empty groups."""
    assert left.ndim == 2 and bias is None and out_dtype is None, "only plain products of groups of rows are emulated"
    assert left.dtype == right.dtype != torch.float64, "Expected mat_a to be Float32, BFloat16 or Float16 matrix"
    assert offs.device == left.device == right.device and offs.dtype == torch.int32, "Offsets have to be int32"
    assert offs.is_contiguous(), "the kernel ignores the offsets' stride"
    is_row_major, is_wgrad = (_is_row_major(left), _is_row_major(right)), right.ndim == 2
    major = torch.cuda.get_device_capability()[0]
    has_kernel = major in (9, 10) and left.dtype == torch.bfloat16
    spans = _spans(host_view(offs) if has_kernel else offs)  # torch's loop waits for them
    if has_kernel:
        assert len(offs) < 1024, "Can't process more than 1024 groups"
        assert left.numel() and right.numel(), "Failed to initialize the TMA descriptor"
        assert all(span.start <= span.stop <= left.shape[is_wgrad] for span in spans), "device-side assert: offsets"
        takes_any_size = is_row_major == (False, True) if is_wgrad else is_row_major[0]
        assert takes_any_size or all(span.start % 8 == 0 for span in spans), "device-side assert: unaligned group"
    width = right.shape[-1]
    output = left.new_empty(*[len(offs)] * is_wgrad, len(left), width + -width % (16 // left.itemsize))[..., :width]
    if is_wgrad:
        grouped_wgrad(*map(host_view, (left.T, right, output, offs)))
        if has_kernel and major == 10:
            host_view(output)[[group for group, span in enumerate(spans) if span.start == span.stop]] = torch.nan
    else:
        grouped_fprop(*map(host_view, (left, right, output, offs)))
    return output.mul_(1)  # which counts as a launch


def _spans(offsets):
    return [slice(*pair) for pair in pairwise([0, *offsets.tolist()])]


def grouped_fprop(x, w, y, offsets, groups=None):
    for span, matrix in zip(_spans(offsets), w, strict=True):
        y[span] = x[span].float() @ matrix.float()


def grouped_wgrad(x, y, grad, offsets):
    for span, matrix in zip(_spans(offsets), grad, strict=True):
        matrix.copy_(x[span].float().T @ y[span].float())
