"""Sampling from a vLLM server: token ids go in, and token ids come out with their log-probabilities."""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from functools import partial
from typing import Any

from plait import seeds
from plait.data.images.rows import RowImages
from plait.errors import Refusal
from plait.training.rl.sampler import Sample
from plait.training.rl.timeout import in_thread
from plait.training.rl.vllm.client import Client, ServerError

PLAIN = {
    **{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "min_tokens": 0, "watermarking": False},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"ignore_eos": True, "skip_special_tokens": False},
}
"""These sample from the model as it is. A field that is left out would get the server's default."""

_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{"min_new_tokens": "min_tokens", "stop_strings": "stop"},
}
_HANDLED_ELSEWHERE = ("max_new_tokens", "eos_token_id", "do_sample", "num_beams", "num_return_sequences")
_WITHOUT_EFFECT = (
    *("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "renormalize_logits"),
    *("length_penalty", "early_stopping"),
)
_OFF_AT_ONE = ("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups")
_OF_THE_MODEL = (
    *("min_new_tokens", "min_length", "stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
    *("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "watermarking_config", "max_time"),
)
"""The settings of a model's generation config that bear on the ranks' samples too."""
_LOWEST_BIAS, _LOWEST_TEMPERATURE = -100, 0.01
_NO_NUMBER = -9999.0
"""vLLM reports this for a log-probability that is infinite. With a NaN it fails to write its answer."""
_NOT_JSON = "Out of range float values"
_NO_NUMBERS = (
    "gives log-probabilities that are no numbers. Either a part of the weights hasn't reached it, or the model "
    "overflows in its dtype. Restart it, and resume the run."
)
_REQUESTS_AT_ONCE = 512


def request_fields(generate: Mapping[str, Any], generation_config: Any) -> dict[str, Any]:
    """Turns a recipe's `generate` section into the fields of a request, and refuses an option that has none."""
    fields: dict[str, Any] = dict(PLAIN)
    for name, value in (
        {name: getattr(generation_config, name, None) for name in _OF_THE_MODEL} | {**generate}
    ).items():
        is_off = not value and not (value == 0 and name.endswith("_token_id"))
        if is_off or name in (*_HANDLED_ELSEWHERE, *_WITHOUT_EFFECT) or (name in _OFF_AT_ONE and value == 1):
            continue
        if name in _FIELDS:
            fields[_FIELDS[name]] = value
        elif name == "suppress_tokens" and isinstance(value, list):
            fields["logit_bias"] = dict.fromkeys(map(str, value), _LOWEST_BIAS)
        else:
            raise Refusal(
                f"generate.{name} can't be used with rollout.server, which takes max_new_tokens, eos_token_id, "
                f"suppress_tokens, {', '.join(_FIELDS)}. Set generate.{name}=null, or drop rollout.server."
            )
    if isinstance(fields["temperature"], float) and fields["temperature"] < _LOWEST_TEMPERATURE:
        raise Refusal(f"vLLM samples at no temperature below {_LOWEST_TEMPERATURE}. Raise generate.temperature.")
    return fields


def complete(
    client: Client, prompt: list[int], count: int, seed: int, limit: int, fields: Mapping[str, Any]
) -> list[Sample]:
    """Returns `count` samples for one prompt."""
    # vLLM adds each sample's index to the seed, and the sum must fit 63 bits.
    request = {"prompt": prompt, "n": count, "seed": seeds.derive(seed) >> 1, "max_tokens": limit}
    request |= {**fields, "min_tokens": min(fields["min_tokens"], limit), "logprobs": 0}
    try:
        answer = client.post("/v1/completions", **request, return_token_ids=True, return_tokens_as_token_ids=True)
    except ServerError as error:
        raise (client.error(_NO_NUMBERS) if _NOT_JSON in str(error) else error) from None
    try:
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        if reasons := {choice["finish_reason"] for choice in choices} - {"stop", "length"}:
            raise client.error(f"has broken off a sample, with the reason {reasons.pop()!r:.40}. See its log.")
        samples = [Sample(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]
        is_whole = len(samples) == count and all(
            0 < len(own.tokens) == len(own.logprobs or ()) <= limit for own in samples
        )
    except (KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise client.error("hasn't returned the token ids and log-probabilities that were asked for. See its log.")
    if not all(value is not None and value > _NO_NUMBER for own in samples for value in own.logprobs or ()):
        raise client.error(_NO_NUMBERS)
    if short := [own for own in choices if own["finish_reason"] == "length" and len(own["token_ids"]) < limit]:
        raise client.error(
            f"has cut a sample off after {len(short[0]['token_ids'])} of {limit} tokens. Start it without a "
            "max_new_tokens in --generation-config or --override-generation-config."
        )
    return samples


class ServerSampler:
    """A `Sampler` that only rank 0 calls. Each prompt is a request of its own, since a request has one seed."""

    def __init__(self, client: Client, fields: Mapping[str, Any]) -> None:
        self._client, self._fields = client, fields

    def __call__(
        self,
        prompts: Sequence[list[int]],
        images: Sequence[RowImages | None],
        per_prompt: int,
        seed: int | Sequence[int],
        limits: Sequence[int],
    ) -> list[Sample]:
        own_seeds = [seeds.derive(seed, index) for index in range(len(prompts))] if isinstance(seed, int) else seed
        futures: list[Future[list[Sample]]] = []
        running: set[Future[list[Sample]]] = set()
        for prompt, own, limit in zip(prompts, own_seeds, limits, strict=True):
            if len(running) == _REQUESTS_AT_ONCE:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    future.result()
            futures.append(in_thread(partial(complete, self._client, prompt, per_prompt, own, limit, self._fields)))
            running.add(futures[-1])
        for future in as_completed(running):
            future.result()  # the first error doesn't wait for the other requests
        return [sample for future in futures for sample in future.result()]
