"""Stand-ins for the kernels of causal-conv1d 1.7, flash-linear-attention 0.6 and mamba-ssm 2.3.

They have the real signatures, refuse what the real ones refuse, and compute each sequence with transformers' fallback.
"""

import inspect
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from plait.compat.hub_kernels import as_kernel_function


def host_view(tensor):
    from tests.emulator import runtime  # only emulated ranks can import it

    return runtime.host_view(tensor)


class StandIns:
    def __init__(self, fallbacks, leaky):
        self._fallbacks, self._leaky, self.calls = fallbacks, leaky, Counter()

    def causal_conv1d_fn(
        self, x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False,
        final_states_out=None, activation=None,
    ):  # fmt: skip
        assert 2 <= weight.shape[1] <= 4, "causal_conv1d only supports width between 2 and 4"
        if seq_idx is not None:
            assert x.stride(1) == 1 and x.stride(2) > 1, "seq_idx is only supported for channel last layout"
            assert x.shape[1] % 8 == x.stride(2) % 8 == 0, "the channels and strides must be multiples of 8"
        run = self._fallback("causal_conv1d_fn", x, weight=weight, bias=bias, activation=activation)
        return self._by_sequence("causal_conv1d_fn", run, [x], 2, _lengths_in(seq_idx, x.shape[::2]))

    def chunk_gated_delta_rule(
        self, q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, **kwargs,
    ):  # fmt: skip
        if cu_seqlens is not None:
            chunks = [-(-length // 64) for length in cu_seqlens_cpu.diff().tolist()]
            expected = [[number, chunk] for number, count in enumerate(chunks) for chunk in range(count)]
            assert chunk_indices.is_cuda and host_view(chunk_indices).tolist() == expected
        tensors, boundaries = [q, k, v, g, beta], (cu_seqlens, cu_seqlens_cpu)
        return self._delta_rule("chunk_gated_delta_rule", tensors, use_qk_l2norm_in_kernel, *boundaries)

    def chunk_kda(
        self, q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
        use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None, **kwargs,
    ):  # fmt: skip
        return self._delta_rule("chunk_kda", [q, k, v, g, beta], use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu)

    def mamba_chunk_scan_combined(
        self, x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None,
        cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False,
    ):  # fmt: skip
        options = {"D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
        scan = self._fallback("mamba_chunk_scan_combined", x, A=A, chunk_size=chunk_size, **options)
        lengths = _lengths_in(seq_idx, x.shape[:2])
        if self._leaky == "beyond a chunk" and x.shape[1] > chunk_size:
            lengths = None
        run = lambda x, dt, B, C: scan(x, dt, B=B, C=C).to(x.dtype)  # noqa: E731
        return self._by_sequence("mamba_chunk_scan_combined", run, [x, dt, B, C], 1, lengths)

    def selective_scan_fn(
        self, u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
    ):
        return self._fallback("selective_scan_fn", u)(u, delta, A, B, C, D, z, delta_bias, delta_softplus).to(u.dtype)

    def mamba_split_conv1d_scan_combined(self, *args):
        raise AssertionError("this kernel would skip the output projection's module")

    mamba_inner_fn = mamba_split_conv1d_scan_combined

    def _delta_rule(self, name, tensors, normalizes, cu_seqlens, on_host):
        lengths = None
        if cu_seqlens is not None:
            assert len(tensors[0]) == 1, "The batch size is expected to be 1 when using `cu_seqlens`."
            assert cu_seqlens.is_cuda and cu_seqlens.dtype == torch.int64 and on_host.is_cpu
            assert torch.equal(host_view(cu_seqlens), on_host)
            lengths = on_host.diff().tolist()
        run = self._fallback(name, tensors[0], use_qk_l2norm_in_kernel=normalizes, chunk_size=8)
        return self._by_sequence(name, lambda *parts: run(*parts)[0], tensors, 1, lengths), None

    def _fallback(self, name, first, **options):
        assert first.is_cuda, f"{name} runs only on a GPU"
        self.calls[name] += 1
        return partial(self._fallbacks[name], **options)

    def _by_sequence(self, name, run, tensors, dim, lengths):
        if lengths is None or name == self._leaky:
            return run(*tensors)
        return torch.cat([run(*row) for row in zip(*(each.split(lengths, dim) for each in tensors), strict=True)], dim)


def _lengths_in(seq_idx, shape):
    if seq_idx is None:
        return None
    assert seq_idx.is_cuda and seq_idx.dtype == torch.int32 and seq_idx.shape == shape
    return host_view(seq_idx)[0].unique_consecutive(return_counts=True)[1].tolist()


@contextmanager
def installed(model, leaky=None):
    """Decorate the model's functions as transformers does where the packages are installed, and count the calls.

    The kernel named `leaky` takes boundaries and ignores them. With "beyond a chunk", Mamba-2's does so on more tokens
    than one chunk has.
    """
    module, fallbacks = sys.modules[type(model).__module__], {}
    stand_ins = StandIns(fallbacks, leaky)
    with ExitStack() as stack:
        for key, function in _kernel_functions(module).items():
            if kernel := getattr(stand_ins, function.name, None):
                fallbacks[function.name] = function.fallback
                package = SimpleNamespace(**{function.name: kernel})
                with mock.patch("transformers.integrations.hub_kernels.importlib.import_module", return_value=package):
                    decorated = use_kernel_func_from_hub_with_fallback(function.name, function.package)(
                        function.fallback
                    )
                stack.enter_context(mock.patch.object(module, key, decorated))
        yield stand_ins.calls


def _kernel_functions(module):
    found = {}
    for key, value in vars(module).items():
        if isinstance(value, torch.nn.Module):
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        while inspect.isfunction(value) and not (function := as_kernel_function(value)):
            value = getattr(value, "__wrapped__", None)
        if inspect.isfunction(value):
            found[key] = function
    return found
