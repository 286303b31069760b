"""A stand-in for `vllm serve` 0.36 with the `sparse_disk` weight transfer, which serves a stock transformers model.

Its routes, fields, checks and forms of errors follow vLLM's source. So do its parameters, which are fused and sharded.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import torch
import transformers
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import safe_open
from safetensors.torch import load_file

_FUSED = {r"[qkv]_proj": "qkv_proj", r"(gate|up)_proj": "gate_up_proj", r"experts\.\d+\.": "experts."}
_STOCK_ROUTES = ("/v1/models", "/v1/completions")


class Failure(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body


def error(status, message, kind="BadRequestError"):
    return Failure(status, {"error": {"message": message, "type": kind, "param": None, "code": status}})


class CompletionRequest(BaseModel):
    """vLLM ignores a field that it doesn't know. Here it is an error, so that a misspelt one shows."""

    model_config = ConfigDict(extra="forbid")
    prompt: list[int] = Field(min_length=1)
    n: int = Field(1, ge=1)
    seed: int = Field(ge=0, lt=2**63)
    max_tokens: int = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(0.6, ge=0)  # as from a model's generation config
    top_k: int = Field(20, ge=-1)
    top_p: float = Field(0.9, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    frequency_penalty: float = Field(0, ge=0, le=0)
    logit_bias: dict[str, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = Field([], max_length=128)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    watermarking: bool | None = None
    logprobs: int | None = Field(None, ge=0)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class StandIn:
    """Tests may change `flags`, and plant faults with `on_request` and `loses`."""

    def __init__(self, folder, dtype=torch.float64, **flags):
        self.folder, self._dtype = Path(folder), dtype
        self.flags = {"dev_mode": True, "backend": "sparse_disk", "logprobs_mode": "raw_logprobs", "api_key": None}
        self.flags |= {"max_model_len": 4096, "quantization": None, "served_model_name": str(folder)} | flags
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.on_request = lambda route, body: None
        self.loses = lambda key, values: False
        """Whether an entry of a patch is silently left out."""
        self.requests, self.files, self.history = [], [], []
        """Each sampling request with the number of updates before it, each patch's bytes and keys, and the weights."""
        self.is_paused, self.label = False, "default"
        self._lock = threading.Lock()
        self._patch_dir, self._copy, self._copy_version, self._loaded, self._is_updating = None, None, 0, 0, False
        self.weights, self._model = self._checkpoint(), None

    def _checkpoint(self):
        files = self.folder.glob("*.safetensors")
        return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}

    def answer(self, method, route, authorization, body):
        self.on_request(route, body)
        if (key := self.flags["api_key"]) and route.startswith("/v1") and authorization != f"Bearer {key}":
            raise Failure(401, {"error": "Unauthorized"})
        handler = getattr(self, method.lower() + route.replace("/", "_"), None)
        if handler is None or not (self.flags["dev_mode"] or route in _STOCK_ROUTES):
            raise error(404, "Not Found", "Not Found")
        with self._lock, torch.no_grad():
            return handler(**body)

    def get_v1_models(self):
        card = {"id": self.flags["served_model_name"], "object": "model", "root": str(self.folder), "parent": None}
        return {"object": "list", "data": [card | {"max_model_len": self.flags["max_model_len"]}]}

    def get_server_info(self):
        model = {name: self.flags[name] for name in ("logprobs_mode", "max_model_len", "quantization")}
        transfer = self.flags["backend"] and {"backend": self.flags["backend"]}
        return {"vllm_config": {"model_config": model, "weight_transfer_config": transfer}}

    def post_pause(self):
        self.is_paused = True
        return {"status": "paused"}

    def post_resume(self):
        self.is_paused = False
        return {"status": "resumed"}

    def get_is_paused(self):
        return {"is_paused": self.is_paused}

    def post_reset_prefix_cache(self):
        self._model = None  # so that samples come from the old weights until this is called
        return {"success": True}

    def get_weight_info(self):
        return {"weight_version": self.label}

    def post_update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True, "new_version": new_version}

    def post_init_weight_transfer_engine(self, init_info):
        assert init_info["base_version"] == 0
        self._patch_dir, self._copy = Path(init_info["patch_dir"]), None
        return {"message": "Weight transfer initialized"}

    def post_start_weight_update(self):
        assert not self._is_updating, "start_weight_update called while a weight update is already active."
        self._is_updating = True
        return {"message": "Weight update started"}

    def post_update_weights(self, update_info):
        assert self.is_paused
        assert self._is_updating, "start_weight_update must be called before update_weights."
        self._is_updating = False  # an error ends the update
        assert self._patch_dir, "Sparse disk weight transfer engine not initialized."
        assert update_info["version"] >= self._loaded, "versions only move forward"
        if self._copy is None:
            self._copy, self._copy_version = self._checkpoint(), 0
        while self._copy_version < update_info["version"]:
            self._apply(self._patch_dir / f"patch-{self._copy_version + 1:012d}.safetensors")
            self._copy_version += 1
        self.weights = {key: tensor.clone() for key, tensor in self._copy.items()}
        self._loaded, self._is_updating = self._copy_version, True
        return {"message": "Weights updated"}

    def _apply(self, path):
        with safe_open(path, "pt") as file:
            assert file.metadata()["format"] == "sparse_disk/1", "not a sparse_disk/1 patch file"
            entries, tensors = json.loads(file.metadata()["patches"]), load_file(path)
        keys = [entry["name"] for entry in entries]
        assert len(set(keys)) == len(keys), "a tensor is patched twice"
        self.files.append((sum(tensor.nbytes for tensor in tensors.values()), keys))
        for group in {entry["group"] for entry in entries}:
            own = [entry for entry in entries if entry["group"] == group]
            parts = (
                tensors[f"{group}.{kind}"].split([each["count"] for each in own]) for kind in ("indices", "values")
            )
            for entry, indices, values in zip(own, *parts, strict=True):
                key = entry["name"]
                assert key in self._copy, f"{key} is not in the checkpoint"
                target = self._copy[key]
                assert (entry["shape"], values.dtype) == ([*target.shape], target.dtype), f"{key} differs in its form"
                assert indices.dtype in (torch.int32, torch.int64)
                assert (indices[1:] > indices[:-1]).all(), f"bad indices for {key}"
                if not self.loses(key, values):
                    target.view(-1)[indices.long()] = values

    def post_finish_weight_update(self, weight_version=None):
        assert self._is_updating, "finish_weight_update called without a matching start_weight_update."
        self._is_updating, self.label = False, weight_version or self.label
        self.history.append(self.weights)
        return {"message": "Weight update finished"}

    def post_weight_checker(self, action):
        assert action == "checksum"
        digests = {}
        for key, tensor in self.weights.items():
            for pattern, fused in _FUSED.items():
                key = re.sub(pattern, fused, key)
            for rank, shard in enumerate(tensor.flatten().tensor_split(2)):
                digest = digests.setdefault(f"dp0:pp0:pcp0:tp{rank}:{key}", hashlib.sha256())
                digest.update(shard.view(torch.uint8).numpy())
        return {"checksums": {name: digest.hexdigest() for name, digest in digests.items()}}

    def post_v1_completions(self, **body):
        try:
            request = CompletionRequest(**body)
        except ValidationError as invalid:
            raise error(400, str(invalid)) from None
        if len(request.prompt) + request.max_tokens > self.flags["max_model_len"]:
            raise error(400, f"This model's maximum context length is {self.flags['max_model_len']} tokens.")
        if request.min_tokens > request.max_tokens:
            raise error(400, "min_tokens must be less than or equal to max_tokens")
        if self.is_paused:
            raise error(503, "Generation is paused.", "ServiceUnavailableError")
        self.requests.append((len(self.history), request))
        request.max_tokens = min(request.max_tokens, self.flags.get("max_new_tokens", request.max_tokens))
        answer = {"object": "text_completion", "choices": self._sample(request)}
        try:
            json.dumps(answer, allow_nan=False)  # as starlette does
        except ValueError as invalid:
            raise error(400, str(invalid)) from None
        return answer

    def _sample(self, request):
        if self._model is None:
            self._model = getattr(transformers, self.config.architectures[0]).from_pretrained(
                None,
                config=self.config,
                state_dict=dict(self.weights),
                dtype=self._dtype,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        ends = [*request.stop_token_ids, *([] if request.ignore_eos else [self.config.get_text_config().eos_token_id])]
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(request.repetition_penalty),
                transformers.TemperatureLogitsWarper(request.temperature),
                transformers.MinPLogitsWarper(request.min_p),
                *([transformers.TopKLogitsWarper(request.top_k)] if request.top_k > 0 else []),
                *([transformers.TopPLogitsWarper(request.top_p)] if request.top_p < 1 else []),
            ]
        )
        generators = [torch.Generator().manual_seed(request.seed + index) for index in range(request.n)]
        ids, found, reasons = torch.tensor([request.prompt] * request.n), [[] for _ in generators], {}
        while len(reasons) < request.n:
            raw = self._model(ids, use_cache=False).logits[:, -1].double()
            logits = raw.clone()
            for token, bias in request.logit_bias.items():
                logits[:, int(token)] += bias
            if ids.shape[1] - len(request.prompt) < request.min_tokens:
                logits[:, ends] = -torch.inf
            logits = processors(ids, logits)
            noise = torch.stack([torch.rand(logits.shape[1], generator=own) for own in generators])
            tokens = (logits - (-noise.log()).log()).argmax(1)
            ids = torch.cat([ids, tokens[:, None]], 1)
            logprobs = (raw if self.flags["logprobs_mode"] == "raw_logprobs" else logits).log_softmax(1)
            for index in set(range(request.n)) - reasons.keys():
                found[index].append(max(logprobs[index, tokens[index]].item(), -9999.0))
                if tokens[index] in ends or self._has_stop_string(request, ids[index]):
                    reasons[index] = "stop"
                elif len(found[index]) == request.max_tokens:
                    reasons[index] = "length"
        return [
            {
                "index": index,
                "finish_reason": reasons[index],
                "token_ids": ids[index, len(request.prompt) :][: len(own)].tolist()
                if request.return_token_ids
                else None,
                "logprobs": None if request.logprobs is None else {"token_logprobs": own},
            }
            for index, own in enumerate(found)
        ]

    def _has_stop_string(self, request, ids):
        if not request.stop:
            return False
        text = transformers.AutoTokenizer.from_pretrained(self.folder).decode(ids[len(request.prompt) :])
        return any(own in text for own in ([request.stop] if isinstance(request.stop, str) else request.stop))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        try:
            route = urlsplit(self.path).path
            status, answer = 200, self.server.stand_in.answer(self.command, route, self.headers["Authorization"], body)
        except ConnectionError:  # a planted death
            return
        except Exception as failure:
            known = failure if isinstance(failure, Failure) else error(500, str(failure), "InternalServerError")
            status, answer = known.status, known.body
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(folder, kind=StandIn, **flags):
    """Yields a stand-in, which listens on a free loopback port at its `url`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.stand_in = stand_in = kind(folder, **flags)
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
