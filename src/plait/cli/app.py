"""The commands, and how errors become exit codes."""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from plait.allocator import restart_keeping_pages
from plait.cli.display import Display, console, described, printable, show
from plait.distributed import torchrun
from plait.errors import PlaitError, Refusal
from plait.training.settings import read_recipe, read_trained
from plait.training.start import start_evaluation, start_generation, start_preparation, start_training

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_SECONDS_FOR_THE_FIRST = 3
_INTERRUPTED = 130
_ROWS_PREVIEWED = 5


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {version('plait')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train unmodified Hugging Face language models across ranks, with the numbers of one process."""


@app.command()
def train(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml | RUN] [key=value ...]")] = None,
) -> None:
    """Train a model, and write a run's folder. On a folder that holds a run, resume it.

    For example: plait train model.name=distilbert/distilgpt2 data.train=rows.jsonl layout.data=2
    """
    with _errors_as_exit_codes():
        start_training(read_recipe(*_split(words)), Display())


@app.command("eval")
def evaluate(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml | RUN] [key=value ...]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the loss, or the reward, on data.eval; given a run's folder, that of its trained model.

    For example: plait eval runs/first data.eval=held_out.jsonl
    """
    with _errors_as_exit_codes():
        scores = start_evaluation(*read_trained(*_split(words)), Display())
    _print([json.dumps(scores) if as_json else described(scores)])


@app.command()
def generate(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml | RUN] [key=value ...]")] = None,
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", metavar="TEXT", help="A text to complete; repeat for more.")
    ] = None,
    as_chat: Annotated[bool, typer.Option("--chat", help="Take each prompt as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each completion.")] = False,
) -> None:
    """Complete prompts; given a run's folder, with its trained model.

    For example: plait generate runs/first generate.max_new_tokens=40 --prompt "A plait has"
    """
    with _errors_as_exit_codes():
        recipe, _ = read_trained(*_split(words))
        lines = start_generation(recipe, prompts or [], as_chat, Display())
    texts = (printable(line["prompt"] + "\n" * as_chat + line["text"]) + "\n" for line in lines)
    _print(list(map(json.dumps, lines) if as_json else texts))


@app.command()
def preview(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml | RUN] [key=value ...]")] = None,
    count: Annotated[
        int | None,
        typer.Option("--rows", min=0, metavar="N", help="How many; by default 5 of each source, and all with --json."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each row's input_ids and labels.")] = False,
) -> None:
    """Show the first rows of data.train as the model will see them, and how long all of them are.

    For example: plait preview model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
    """
    with _errors_as_exit_codes():
        rows, tokenizer = start_preparation(read_recipe(*_split(words)), is_strict=False)
    from plait.cli.preview import print_as_json, print_preview

    if as_json:
        print_as_json(rows, len(rows) if count is None else count)
    else:
        print_preview(rows, _ROWS_PREVIEWED if count is None else count, tokenizer)


@app.command()
def prepare(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE.yaml | RUN] [key=value ...]")] = None,
) -> None:
    """Tokenize data.train and data.eval on all cores, so that a job with the same settings starts at once.

    For example: plait prepare recipe.yaml
    """
    with _errors_as_exit_codes():
        start_preparation(read_recipe(*_split(words)), is_strict=True)


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    destination: Annotated[Path, typer.Argument(metavar="DEST")],
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16, fp16 or fp64; by default that of the source's weights.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA adapter into its model's weights.")] = False,
) -> None:
    """Turn a checkpoint, or a run's last one, into a folder for stock from_pretrained.

    For example: plait export runs/first tuned --dtype bf16
    """
    with _errors_as_exit_codes():
        from plait.training.export import export

        export(source.expanduser(), destination.expanduser(), dtype, merge)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default report.html in the first run.")
    ] = None,
) -> None:
    """Write one HTML page with the curves, layouts and settings of runs, which may still be under way.

    For example: plait report runs/first runs/second --output both.html
    """
    with _errors_as_exit_codes():
        from plait.training.report.page import write_report

        write_report([run.expanduser() for run in runs], output and output.expanduser())


@app.command()
def convert(config: Annotated[Path, typer.Argument(metavar="CONFIG")]) -> None:
    """Print the recipe for a DeepSpeed, Accelerate or ColossalAI config, and say what became of each key.

    For example: plait convert ds_config.json > recipe.yaml
    """
    with _errors_as_exit_codes():
        from plait.tools.convert.conversion import convert

        conversion = convert(config.expanduser())
    show("\n".join(conversion.account))
    for note in conversion.notes:
        show(note, "yellow")
    _print([conversion.recipe])


def _print(lines: list[str]) -> None:
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(lines).rstrip("\n"))


def _split(words: list[str] | None) -> tuple[Path | None, list[str]]:
    if words and ("=" not in words[0] or os.path.exists(words[0])):  # noqa: PTH110
        return Path(words[0]), words[1:]
    return None, words or []


@contextmanager
def _errors_as_exit_codes() -> Iterator[None]:
    Display().enter_process()
    try:
        yield
    except KeyboardInterrupt:
        console().show_cursor()  # the rank that hid it was killed
        show("Interrupted.")
        raise typer.Exit(_INTERRUPTED) from None
    except Exception as error:
        if _is_first_to_fail():
            console().show_cursor()
            is_explained = isinstance(error, PlaitError)
            show(
                f"error: {error}" if is_explained else "".join(traceback.format_exception(error)).rstrip(),
                "red",
            )
        else:
            time.sleep(_SECONDS_FOR_THE_FIRST)  # torchrun ends all ranks as soon as one exits
        raise typer.Exit(2 if isinstance(error, Refusal) else 1) from None


def _is_first_to_fail() -> bool:
    if not torchrun.is_the_parent():
        return True
    from plait.distributed.job import first_to_fail

    return first_to_fail()


def main() -> None:
    restart_keeping_pages()
    try:
        app(prog_name="plait")
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            os._exit(_INTERRUPTED)  # Python would wait for a save that is under way
        raise
