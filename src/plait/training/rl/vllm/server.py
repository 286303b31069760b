"""The run's vLLM server, as all ranks see it: they send it their weights, and wait for its samples."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plait import seeds
from plait.config.recipe import Recipe
from plait.data.batch import NO_TARGET
from plait.distributed.sync import run_on_all, run_on_rank0, run_with_heartbeat
from plait.engine.engine import Engine, count_updates
from plait.engine.export.stream import WeightStream
from plait.engine.savepoint import Savepoint
from plait.errors import Refusal, explain_write_errors
from plait.phases import phase
from plait.training.inputs import Inputs, make_model_ref
from plait.training.rl.rollouts import Rollouts
from plait.training.rl.sampler import SamplingOptions
from plait.training.rl.timeout import in_thread
from plait.training.rl.vllm.checks import check_folder, check_server, logprobs_problems
from plait.training.rl.vllm.client import Client
from plait.training.rl.vllm.rollouts import ServerRollouts
from plait.training.rl.vllm.sampler import PLAIN, ServerSampler, request_fields
from plait.training.rl.vllm.transfer import Transfer

T = TypeVar("T")

_COMPARED_PROMPTS, _COMPARED_TOKENS = 4, 16


def _on_rank0(work: Callable[[], T]) -> T:
    """Like `run_on_rank0`, but `rollout.timeout` limits the wait, and not `train.hang_timeout`."""
    result: Any = run_with_heartbeat("vLLM", work if dist.get_rank() == 0 else lambda: None)
    return run_on_rank0("vLLM", lambda: result)


class Server:
    """The run's server. Every rank has one of these and makes the same calls, but only rank 0 talks to vLLM."""

    def __init__(self, recipe: Recipe, inputs: Inputs, may_sample: bool) -> None:
        self._recipe, self.settings = recipe, recipe.rollout
        self._is_used = may_sample
        self.refuse_if_unused()
        if inputs.has_images:
            raise Refusal("rollout.server can't sample for rows with images. Drop it, and the ranks will sample.")
        model = run_on_all("vLLM", make_model_ref(inputs.fitted(recipe.model)).build_on_meta)
        self._generation_config, self._max_length = model.generation_config, inputs.max_length
        fields = request_fields(recipe.generate.model_dump(), self._generation_config)
        self._client = run_on_all("vLLM", lambda: Client(self.settings))
        self._logprobs_mode = _on_rank0(
            lambda: check_server(self._client, recipe, model.config, inputs.max_length, fields)
        )
        if folder := self.settings.folder:
            run_on_rank0("vLLM", lambda: check_folder(Path(folder)))
        self._is_used = False
        self._transfer: Transfer | None = None
        self._sent_updates: int | None = None
        self._background: Future[Any] | None = None
        self._metrics: dict[str, float] = {}

    def refuse_if_unused(self) -> None:
        if not self._is_used:
            raise Refusal(
                f"rollout.server would have no effect, since train.objective={self._recipe.train.objective} draws no "
                "samples with these settings. Drop it."
            )

    def rollouts(self, engine: Engine, options: SamplingOptions, *others: Any) -> Rollouts:
        """`others` are the further arguments of `Rollouts`."""
        self._engine, self._stream, self._is_used = engine, WeightStream(engine), True
        fields = request_fields(options.generate, self._generation_config)
        for problem in logprobs_problems(self._logprobs_mode, self._recipe, fields):  # by an objective's temperature
            raise Refusal(str(self._client.error(problem)))
        sampler = ServerSampler(self._client, fields | {"stop_token_ids": options.generate["eos_token_id"]})
        return ServerRollouts(self, sampler, options, *others)

    def begin(self, work: Callable[[], T]) -> Future[T] | None:
        """Starts `work` in a thread of rank 0, and returns its future there."""

        def checked() -> T:
            result = work()
            self._opened().check_label()
            return result

        self._background = in_thread(checked) if dist.get_rank() == 0 else None
        return self._background

    def result(self, future: Future[T] | None) -> T:
        """Waits for what `begin` has started. Every rank gets its result, or its error."""
        self._wait(future)
        result: Any = run_on_rank0("vLLM", lambda: future and future.result())
        return result

    def _wait(self, future: Future[Any] | None) -> None:
        start = time.perf_counter()
        with phase("waiting"):
            run_with_heartbeat("vLLM", lambda: future and future.result())
        self._count("sampling/wait_seconds", time.perf_counter() - start)

    def send_weights(self, batch: Mapping[str, Any]) -> None:
        """Leaves the server idle, with the policy's weights. Its samples for `batch` are compared with the policy."""
        if self._sent_updates == (updates := count_updates(self._engine)):
            self._wait(self._background)
            return
        fixed = partial(self._write, may_change=False) if self._sent_updates is None else None
        try:
            self._stream.send(self._write, fixed)  # the server may still be sampling meanwhile
            self._wait(self._background)
            self._count("sampling/transfer_bytes", _on_rank0(self._apply))
        except Exception:
            self.close()  # the files may take the room that the run's last checkpoint needs
            raise
        self._compare(batch)
        self._sent_updates = updates

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def close(self) -> None:
        self._client.is_closed = True
        if self._transfer:
            self._transfer.close()

    def _count(self, name: str, amount: float) -> None:
        self._metrics[name] = self._metrics.get(name, 0) + amount

    @property
    def _folder(self) -> Path:
        run, shared = Path(str(self._recipe.output.dir)), self.settings.folder
        return Path(shared, f"plait-patches-{seeds.derive(str(run)):x}") if shared else run / "patches"

    def _opened(self) -> Transfer:
        self._transfer = self._transfer or Transfer(self._client, self._folder, int(self.settings.patch_mib * 2**20))
        return self._transfer

    def _write(self, key: str, tensor: torch.Tensor, may_change: bool = True) -> None:
        with explain_write_errors("The server's weights", f"{self._folder} or the temporary folder"):
            self._opened().writer.add(key, tensor, may_change)

    def _apply(self) -> int:
        with explain_write_errors("The server's weights", self._folder):
            return self._opened().apply()

    def _compare(self, batch: Mapping[str, Any]) -> None:
        """Without a temperature or other options, all of vLLM's modes report the model's own log-probabilities."""
        pairs = zip(batch["input_ids"][:_COMPARED_PROMPTS], batch["attention_mask"], strict=False)
        prompts = [ids[mask.bool()].tolist() for ids, mask in pairs]
        limits = [min(_COMPARED_TOKENS, self._max_length - len(prompt)) for prompt in prompts]
        samples = _on_rank0(lambda: ServerSampler(self._client, PLAIN)(prompts, [], 1, 0, limits))
        rows = [torch.tensor(prompt + sample.tokens) for prompt, sample in zip(prompts, samples, strict=True)]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        positions = torch.arange(ids.shape[1])
        is_token = positions < torch.tensor([[len(row)] for row in rows])
        is_new = is_token & (positions >= torch.tensor([[len(prompt)] for prompt in prompts]))
        compared = {"input_ids": ids, "attention_mask": is_token.long(), "labels": ids.masked_fill(~is_new, NO_TARGET)}
        savepoint = Savepoint(self._engine)
        ours = self._engine.score(compared, lambda out, rows: out.logprobs)[is_new]
        savepoint.roll_back()  # dropout follows from the number of calls, and a resumed run makes other transfers
        theirs = torch.tensor([value for sample in samples for value in sample.logprobs or ()], dtype=torch.float64)
        self._metrics["sampling/transfer_difference"] = difference = (ours - theirs).abs().mean().item()
        if not difference <= self.settings.max_logprob_difference:
            raise self._client.error(
                f"differs from the model that is trained: after a transfer its log-probabilities are off by "
                f"{difference:.3g} on average. Check that it has the model's config, also what model.config changes. "
                "If that is only rounding, raise rollout.max_logprob_difference."
            )
