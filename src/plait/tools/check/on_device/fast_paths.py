"""From the ranks' records to which fast paths are on, and why each other is off."""

from collections.abc import Mapping

from plait.engine.choose import PRECISIONS
from plait.errors import list_some
from plait.kernels.paths import FastPath, FastPathRecord
from plait.tools.check.candidate import CheckSetup
from plait.tools.check.verdict import PathStatus

_NEEDS = {
    FastPath.FLASH_ATTENTION: FastPath.ATTENTION_BY_ROW,
    FastPath.CUDNN_ATTENTION: FastPath.FLASH_ATTENTION,
    FastPath.KEPT_ATTENTION: FastPath.FLASH_ATTENTION,
    FastPath.COMPILE: FastPath.FLASH_ATTENTION,
    FastPath.FUSED_HEAD_GRADIENT: FastPath.CHUNKED_HEAD,
}
_IN_16_BITS = {
    *(FastPath.FLASH_ATTENTION, FastPath.CUDNN_ATTENTION, FastPath.KEPT_ATTENTION, FastPath.COMPILE),
    *(FastPath.FUSED_LOSS, FastPath.FUSED_HEAD_GRADIENT),
}
_ON_GPUS = {*_IN_16_BITS, FastPath.MASKS_WITHOUT_SYNC, FastPath.OFFLOAD_OVERLAP}
_UNREACHED = {
    FastPath.MASKS_WITHOUT_SYNC: "the model's masks don't number packed rows, or are those of SDPA",
    FastPath.KEPT_ATTENTION: "no attention is recomputed",
    FastPath.OFFLOAD_OVERLAP: "nothing is offloaded",
    FastPath.ONEDNN: "it is for x86 processors, and for larger matrices than the twin's",
}


def name_of(path: FastPath) -> str:
    return path.name.lower()


def statuses(records: Mapping[int, FastPathRecord], setting: CheckSetup) -> dict[str, PathStatus]:
    """`records` are by rank. A rank that never comes to a path, as a first stage to the loss, has no say in it."""
    found: dict[str, PathStatus] = {}
    reasons: dict[int, dict[FastPath, str | None]] = {rank: _reasons(own, setting) for rank, own in records.items()}
    for path in FastPath:
        on = [rank for rank, record in records.items() if path in record.ran]
        off = {rank: reason for rank in records if rank not in on and (reason := reasons[rank][path])}
        if not on:
            reason = next(iter(off.values()), _UNREACHED.get(path, "no pass has come to it"))
        elif off:
            ranks = list_some([str(rank) for rank in off], 8)
            reason = f"only on rank{'s' * (len(off) > 1)} {ranks}: {next(iter(off.values()))}"
        else:
            reason = next(filter(None, (_exception(records[rank], path) for rank in on)), None)
        found[name_of(path)] = PathStatus(on=bool(on) and not off, reason=reason)
    return found


def _reasons(record: FastPathRecord, setting: CheckSetup) -> dict[FastPath, str | None]:
    """For each path that a rank hasn't run, what it knows against it."""
    reasons: dict[FastPath, str | None] = {}
    for path in FastPath:
        needed = _NEEDS.get(path)
        lacks = f"it needs {name_of(needed)}" if needed and needed not in record.ran and reasons[needed] else None
        reasons[path] = _unfit(path, setting) or lacks or record.failed.get(path) or record.passed_over.get(path)
    return reasons


def _unfit(path: FastPath, setting: CheckSetup) -> str | None:
    if path in _ON_GPUS and setting.device != "cuda":
        return "it is for GPUs"
    if path in _IN_16_BITS and PRECISIONS[setting.precision].itemsize != 2:
        return "it is for bf16 and fp16"
    if path is FastPath.ONEDNN and (setting.device, setting.precision) != ("cpu", "fp32"):
        return "it is for fp32 on the CPU"
    return None


def _exception(record: FastPathRecord, path: FastPath) -> str | None:
    """Of a path that has run. Most are passed over for some micro-batches, which is no news."""
    by_block = record.passed_over.get(path) if path is FastPath.FLASH_ATTENTION else None
    reason = record.failed.get(path) or by_block
    return f"but not everywhere: {reason}" if reason else None
