"""Uploads a run's model to `output.hub`, in one commit. It needs only the run's folder, and no torch."""

import json
import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import _http, http_backoff

from plait.config.recipe import OutputSection, Recipe
from plait.errors import HIDDEN, PlaitError, Refusal, first_line, without_secrets
from plait.models.hub import is_commit
from plait.training.monitor.redaction import redact_message, without_paths
from plait.training.recipes import read_recipe
from plait.training.run import resume
from plait.training.run.folder import RunFolder, holds_a_model, replace_file
from plait.training.run.stopping import CALLBACK

log = logging.getLogger("plait")

_KEYS = {"hub", "hub_public", "hub_best", "hub_replace"}
_WITHOUT_EFFECT_ON_THE_MODEL: dict[str, Any] = {
    "train": {"device", "time_limit", "hang_timeout", "accept_changes"},
    "output": {"dir", *_KEYS},
    **dict.fromkeys(("model", "layout", "rollout"), True),  # a run's `model` can't change
}
_WEIGHTS = re.compile(r"(adapter_)?config\.json|.*\.(safetensors|bin|gguf|onnx|pth?|ckpt|h5|msgpack)")
_READ_BY_LOADERS = re.compile(
    r"[^/]*(\.safetensors|model[^/]*\.(bin|h5|msgpack)|\.index\.json|config\.json)|tokenizer\.(json|model)"
    r"|(special_tokens_map|added_tokens|base_quantization|best)\.json|vocab\.(json|txt)|merges\.txt|spk_dict\.pt"
    r"|chat_template\.(json|jinja)|additional_chat_templates/.*"
)
"""An earlier model's file of this kind would be loaded with the new one, or in its place."""
_SECONDS_OF_SILENCE = 120
_GET_ACCESS = "Set HF_TOKEN to a token that may write there, or log in with `hf auth login`."


@dataclass
class _Record:
    """The run's `hub.json`, by which it knows its own commits."""

    run: str = field(default_factory=lambda: token_hex(4))
    """It ends their titles, since the answer to a commit may get lost."""
    commit: str | None = None
    is_pending: bool = False

    @classmethod
    def read(cls, run: RunFolder) -> "_Record | None":
        try:
            return cls(**json.loads((run.path / "hub.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, run: RunFolder) -> None:
        replace_file(run.path / "hub.json", json.dumps(asdict(self), indent=2) + "\n")


def check(recipe: Recipe, run: RunFolder) -> None:
    """Refuses what would keep the upload from succeeding. It makes the repository, since nothing else proves that."""
    output, model = recipe.output, recipe.model
    if output.hub_best and not output.best:
        raise Refusal("output.hub_best=true uploads best/, which this run won't have. Set output.best, or drop it.")
    if model.lora and model.name == output.hub:
        raise Refusal(f"output.hub={output.hub} is the base model, which its adapter would replace. Choose another.")
    with (
        _explained(Refusal, f"output.hub={output.hub} can't be used", "Or train with output.hub=null."),
        _client() as api,
    ):
        repository = _open_repository(api, output, _Record.read(run))
    which = "best" if output.hub_best else "final"
    log.info("The %s model will go to the %s repository %s.", which, _visibility(repository), repository.id)
    if output.best and not output.hub_best:
        log.info("To upload the best one instead, set output.hub_best=true.")
    if model.lora and Path(model.name).exists():
        log.warning("model.name is a folder, so an uploaded adapter won't name its base. A hub name would be kept.")


def is_all_that_is_left(recipe: Recipe, run: RunFolder) -> bool:
    """Returns whether the recipe asks nothing more of a run that has ended than to upload its model."""
    if not (recipe.output.hub and _has_ended(run)):
        return False
    record, stored = _Record.read(run), read_recipe(run.recipe)
    if run.read_status().get("reason") == CALLBACK and not (record and record.is_pending):
        return False  # it trains on
    given = resume.continue_recipe(recipe, stored, run)
    new, old = (each.model_dump(exclude=_WITHOUT_EFFECT_ON_THE_MODEL) for each in (given, stored))
    return new == old


def upload(output: OutputSection, run: RunFolder, signal: str | None) -> None:
    """Uploads the model of a run that has ended with one, unless `signal` has told the job to stop."""
    if not _has_ended(run):
        return
    folder = run.best if output.hub_best else run.model
    again = f"`plait train {run.as_word}` repeats the upload without training."
    with run.locked():  # or a resumed run might export over the files
        stored, record = read_recipe(run.recipe), _Record.read(run) or _Record()
        stored.output = stored.output.model_copy(update=output.model_dump(include=_KEYS))
        resume.store_recipe(run, stored, run.read_choices())
        record.is_pending = True
        record.write(run)
        if signal:
            log.warning("The model isn't uploaded, because of %s. %s", signal, again)
            return
        log.info("Uploading %s to %s. If that is cut short, %s", folder, output.hub, again)
        safe = f"The model is safe in {shlex.quote(str(folder))}, and {again}"
        with _explained(PlaitError, f"The upload to {output.hub} has failed", safe), _client() as api:
            if not holds_a_model(folder):
                raise Refusal(f"there is no model in {folder}. For the final one, set output.hub_best=false.")
            repository = _open_repository(api, output, record)
            record.commit = _commit(api, repository, folder, f"Upload {folder.name}/ of plait run {record.run}")
        record.is_pending = False
        record.write(run)
    address = without_secrets(f"{api.endpoint}/{repository.id}")
    log.info("The model is in the %s repository %s", _visibility(repository), address)


def _has_ended(run: RunFolder) -> bool:
    status = run.read_status()
    return holds_a_model(run.model) and (status.get("status") == "finished" or status.get("reason") == CALLBACK)


def _open_repository(api: "hub.HfApi", output: OutputSection, record: _Record | None) -> "hub.ModelInfo":
    """Returns the repository, which is made if need be. One that the model may not go into is refused."""
    if hub.is_offline_mode():
        raise Refusal("HF_HUB_OFFLINE is set. Unset it, or add output.hub to the finished run on another machine.")
    if not hub.get_token():
        raise Refusal(f"there is no token for the hub. {_GET_ACCESS}")
    user, name = api.whoami(), str(output.hub)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise Refusal(f"the token may only read. {_GET_ACCESS}")
    name = name if "/" in name else f"{user['name']}/{name}"
    try:
        repository = api.model_info(name, timeout=_SECONDS_OF_SILENCE)
    except RepositoryNotFoundError:
        api.create_repo(name, private=not output.hub_public, exist_ok=True)
        repository = api.model_info(name, timeout=_SECONDS_OF_SILENCE)
    _check_write_access(api, name)
    if not (repository.private or output.hub_public):
        raise Refusal("the repository is public. Choose another, make it private, or set output.hub_public=true.")
    if repository.private and output.hub_public:
        log.warning("%s stays private, since all its history would show. Its settings can make it public.", name)
    if _holds_weights(repository) and not (output.hub_replace or _is_of_this_run(api, repository, record)):
        raise Refusal(
            "the repository holds a model, and its last commit isn't this run's. Choose another, or set "
            "output.hub_replace=true, which leaves that model only in the repository's history."
        )
    return repository


def _check_write_access(api: "hub.HfApi", name: str) -> None:
    try:
        api.auth_check(name, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code != 404:  # a hub of one's own may lack this route
            raise


def _files(repository: "hub.ModelInfo") -> list[str]:
    return [file.rfilename for file in repository.siblings or ()]


def _holds_weights(repository: "hub.ModelInfo") -> bool:
    return any(map(_WEIGHTS.fullmatch, _files(repository)))


def _is_of_this_run(api: "hub.HfApi", repository: "hub.ModelInfo", record: _Record | None) -> bool:
    if record is None:
        return False
    return repository.sha == record.commit or api.list_repo_commits(repository.id)[0].title.endswith(record.run)


def _visibility(repository: "hub.ModelInfo") -> str:
    return "private" if repository.private else "public"


def _commit(api: "hub.HfApi", repository: "hub.ModelInfo", folder: Path, title: str) -> str:
    """`upload_folder` may take several commits, between which the repository would hold half a model."""
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = {name.as_posix(): path for name, path in paths.items() if not any(part[0] == "." for part in name.parts)}
    stale = [name for name in _files(repository) if name not in files and _READ_BY_LOADERS.fullmatch(name)]
    operations: list[Any] = [hub.CommitOperationAdd(name, _content(path)) for name, path in files.items()]
    operations += map(hub.CommitOperationDelete, stale)
    parent = repository.sha if is_commit(repository.sha) else None  # so that it fails if another has come first
    return api.create_commit(repository.id, operations, commit_message=title, parent_commit=parent).oid


def _content(file: Path) -> Path | bytes:
    """A config may name the folders that the run has read, as an adapter's does its base."""
    if not file.name.endswith("config.json"):
        return file
    shared = without_paths(settings := json.loads(file.read_bytes()))
    return file if shared == settings else (json.dumps(shared, indent=2) + "\n").encode()


@contextmanager
def _client() -> Iterator["hub.HfApi"]:
    """On its own the library waits for ever on a silent connection, and logs a signed address with each retry."""

    def hide_secrets(record: logging.LogRecord) -> bool:
        record.msg, record.args = without_secrets(record.getMessage()), ()
        return True

    def new_session() -> Any:
        """The library makes one after each failure to connect."""
        (session := factory()).timeout = _SECONDS_OF_SILENCE
        return session

    # `set_client_factory` would close the session, and nothing public returns the factory that a user may have set.
    factory, timeout = _http._GLOBAL_CLIENT_FACTORY, hub.get_session().timeout
    _http._GLOBAL_CLIENT_FACTORY, hub.get_session().timeout = new_session, _SECONDS_OF_SILENCE
    (retries := logging.getLogger(http_backoff.__module__)).addFilter(hide_secrets)
    try:
        yield hub.HfApi()
    finally:
        _http._GLOBAL_CLIENT_FACTORY, hub.get_session().timeout = factory, timeout
        retries.removeFilter(hide_secrets)


@contextmanager
def _explained(kind: type[PlaitError], what: str, ending: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(f"{what}: {error if isinstance(error, Refusal) else _why(error)}\n{ending}") from None


def _why(error: BaseException) -> str:
    """The library's own message may quote the token, or a signed address."""
    while type(error) is RuntimeError and error.__cause__:  # it only names the file
        error = error.__cause__
    cause = first_line(error)
    if isinstance(error, HfHubHTTPError):
        cause = f"the hub answers {error.response.status_code} {error.server_message or error.response.reason_phrase}"
    cause = redact_message(cause.replace(hub.get_token() or HIDDEN, HIDDEN), {}).rstrip(".")
    is_denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
    return f"{cause}. {_GET_ACCESS if is_denied else 'Check the connection, and try again.'}"
