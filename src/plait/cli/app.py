"""Defines the commands, and turns their errors into exit codes.

Each command imports what it needs. `--help` needs none of it, and `main` runs the imports up here a second time.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from plait.config.hardware import GPUS, HERE
from plait.cpu.allocator import reexec_with_malloc_tunables
from plait.cpu.imports import keep_imports_frozen
from plait.distributed import environment
from plait.errors import INTERRUPTED, PlaitError, Refusal, format_traceback, printable

if TYPE_CHECKING:
    from plait.config.recipe import ModelSection, Recipe

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE.yaml | RUN] [key=value ...]",
        help="A recipe or a run's folder, and settings that win over its own.",
    ),
]

_SECONDS_FOR_THE_REPORT, _SECONDS_TO_EXIT = 60, 5
_ROWS_PREVIEWED = 5


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"plait {version('plait')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train unmodified Hugging Face language models across ranks, with the numbers of one process."""


@app.command(short_help="Train a model, or resume a run.")
def train(arguments: Arguments = None) -> None:
    """Train a model, and write a run's folder. On a folder that holds a run, resume it.

    For example: plait train model.name=distilbert/distilgpt2 data.train=rows.jsonl layout.data=2
    """
    with _errors_as_exit_codes():
        from plait.cli.display import ProgressBar, set_up_logging
        from plait.training.api import start_training

        start_training(_read_recipe(arguments, trains=True), [ProgressBar()], set_up_logging)


@app.command("eval", short_help="Measure the loss or reward on held-out rows.")
def evaluate(
    arguments: Arguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the loss, or the reward, on data.eval; given a run's folder, that of its trained model.

    For example: plait eval runs/first data.eval=held_out.jsonl
    """
    with _errors_as_exit_codes():
        from plait.cli.display import format_scores, set_up_logging
        from plait.training.api import start_evaluation

        scores = start_evaluation(*_read_trained_recipe(arguments), set_up_logging)
    _print_on_rank0([json.dumps(scores) if as_json else format_scores(scores)])


@app.command(short_help="Complete prompts.")
def generate(
    arguments: Arguments = None,
    prompts: Annotated[
        list[str] | None, typer.Option("--prompt", metavar="TEXT", help="A text to complete; repeat for more.")
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image", metavar="PATH", help="An image for each prompt, at its <image> or first; repeat for more."
        ),
    ] = None,
    as_chat: Annotated[bool, typer.Option("--chat", help="Take each prompt as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each completion.")] = False,
) -> None:
    """Complete prompts; given a run's folder, with its trained model.

    For example: plait generate runs/first generate.max_new_tokens=40 --prompt "A plait has"
    """
    with _errors_as_exit_codes():
        from plait.cli.display import set_up_logging
        from plait.training.api import start_generation

        recipe, _ = _read_trained_recipe(arguments)
        lines = start_generation(recipe, prompts or [], as_chat, set_up_logging, images or [])
    separator = "\n" if as_chat or images else ""
    texts = (printable(line["prompt"] + separator + line["text"]) + "\n" for line in lines)
    _print_on_rank0(list(map(json.dumps, lines) if as_json else texts))


@app.command(short_help="Show rows as the model will see them.")
def preview(
    arguments: Arguments = None,
    count: Annotated[
        int | None,
        typer.Option("--rows", min=0, metavar="N", help="How many; by default 5 of each source, and all with --json."),
    ] = None,
    reads_all: Annotated[
        bool, typer.Option("--all", help="Tokenize all rows, as a run would, and count their lengths.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each row's input_ids and labels.")] = False,
) -> None:
    """Show the first rows of data.train as the model will see them. Only --all reads more rows than are shown.

    For example: plait preview model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
    """
    count = _ROWS_PREVIEWED if count is None and not as_json else count
    with _errors_as_exit_codes():
        from plait.training.api import start_preparation, start_preview

        recipe = _read_recipe(arguments)
        with redirect_stdout(sys.stderr):  # a transform may print
            if count and not reads_all:
                rows, is_whole, tokenizer = start_preview(recipe, count)
            else:
                (rows, tokenizer), is_whole = start_preparation(recipe, is_strict=False), True
    from plait.cli.preview import print_as_json, print_preview

    count = len(rows) if count is None else count
    if as_json:
        print_as_json(rows, count)
    else:
        print_preview(rows, count, tokenizer, is_whole)


@app.command(short_help="Tokenize the data ahead of a job.")
def prepare(arguments: Arguments = None) -> None:
    """Tokenize data.train and data.eval on all cores, so that a job with the same settings starts at once.

    For example: plait prepare recipe.yaml
    """
    with _errors_as_exit_codes():
        from plait.training.api import start_preparation, start_stream_check

        if (recipe := _read_recipe(arguments)).data.streaming:
            start_stream_check(recipe)
        else:
            start_preparation(recipe, is_strict=True)


@app.command(short_help="List the token cache, or clear it.")
def cache(
    clears: Annotated[
        bool,
        typer.Option("--clear", help="Remove all that no run is using, probe results and measurements."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, of what is left.")] = False,
) -> None:
    """List the tokenized sources in the cache, with their size and last use. PLAIT_CACHE sets its place.

    For example: plait cache --clear
    """
    with _errors_as_exit_codes():
        from plait.cli.cache import clear, listing

        cleared = clear() if clears else []
        _print_on_rank0(listing(as_json) if as_json or not clears else cleared)


@app.command(short_help="Verify that a layout gives the numbers of one process.")
def check(
    arguments: Arguments = None,
    keep_replacements: Annotated[
        bool, typer.Option("--keep-replacements", help="Make the plan's replacements in the reference too.")
    ] = False,
    on_device: Annotated[
        bool, typer.Option("--on-device", help="Check on the run's devices, in its precision and with its fast paths.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Verify on a tiny version of the model that the layout, plan and LoRA give the numbers of one process.

    For example: plait check model.name=distilbert/distilgpt2 layout.data=2 layout.tensor=2 layout.pipeline=2

    With --on-device it runs on the GPUs here, or on the job's ranks under torchrun, and says which fast paths are on.
    """
    with _errors_as_exit_codes():
        from plait.cli.display import print_verdict
        from plait.tools.check.api import start_check
        from plait.tools.check.config import CheckConfig

        verdict = start_check(CheckConfig.of(_read_recipe(arguments), keep_replacements, on_device))
        print_verdict(verdict, as_json)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command(short_help="Estimate memory and time, or find the best layout.")
def plan(
    arguments: Arguments = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Search the layouts of so many ranks.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each rank, such as 80GiB. Alone, it finds the fewest ranks.")
    ] = None,
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{HERE} for this machine, or one of {', '.join(GPUS)}.")
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What the host has for each rank to offload to, such as 500GiB.")
    ] = None,
    image_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="Take each row to have N image tokens, where the data has no images."),
    ] = None,
    tries: Annotated[
        int | None,
        typer.Option("--try", metavar="N", help="Run the best N layouts here for a few steps, and rank them by that."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Estimate a layout's memory, traffic and step time from the model's config, or find the fastest that fit.

    For example: plait plan model.name=HuggingFaceTB/SmolLM2-135M train.batch_size=64 --ranks 8 --memory 24GiB

    With --try it measures on this machine, or on the job's ranks under torchrun, and later estimates learn from that.
    """
    with _errors_as_exit_codes():
        from plait.cli.display import show
        from plait.tools.planner.request import PlanRequest

        request = PlanRequest.of(_read_recipe(arguments), ranks, memory, hardware, host_memory, image_tokens, tries)
        from plait.cli.planning import as_data, as_lines, refusal_as_data
        from plait.tools.planner.api import run_planner
        from plait.tools.planner.search import NothingFits

        try:
            with redirect_stdout(sys.stderr):  # a user's plan or transform may print
                result = run_planner(request)
        except NothingFits as refusal:
            if as_json:
                _print_on_rank0([json.dumps(refusal_as_data(refusal))])
            raise
    if as_json:
        for line in result.basis:
            show(line)
    _print_on_rank0([json.dumps(as_data(result))] if as_json else as_lines(result, request.searches))
    for warning in result.warnings:
        show(warning, "yellow")


@app.command(short_help="Turn a checkpoint into a model's folder.")
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    destination: Annotated[Path, typer.Argument(metavar="DEST")],
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16, fp16 or fp64; by default that of the source's weights.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA adapter into its model's weights.")] = False,
) -> None:
    """Turn a checkpoint, or a run's last one, into a folder that from_pretrained loads.

    With --merge it also takes the adapter in a run's best/. For example: plait export runs/first tuned --dtype bf16
    """
    with _errors_as_exit_codes():
        from plait.training.run.export import export_run

        export_run(source.expanduser(), destination.expanduser(), dtype, merge)


@app.command(short_help="Write an HTML page about runs.")
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="By default in the first run: report.html, or report-vs-OTHERS.html for several.",
        ),
    ] = None,
) -> None:
    """Write one HTML page with the curves, layouts and settings of runs, which may still be under way.

    For example: plait report runs/first runs/second --output both.html
    """
    with _errors_as_exit_codes():
        from plait.training.monitor.report.page import write_report

        write_report([run.expanduser() for run in runs], output and output.expanduser())


@app.command(short_help="Turn another trainer's config into a recipe.")
def convert(
    config: Annotated[Path, typer.Argument(metavar="CONFIG")],
    ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of GPUs that a trainer's config ran on.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="NAME", help="What a config of TRL trains, such as sft, dpo or grpo.")
    ] = None,
) -> None:
    """Print the recipe for another trainer's config, and say what became of each key.

    It reads those of TRL, Axolotl, LlamaFactory, DeepSpeed, Accelerate and ColossalAI.

    For example: plait convert sft.yaml --ranks 8 > recipe.yaml
    """
    with _errors_as_exit_codes():
        from plait.cli.display import show
        from plait.tools.convert.conversion import convert

        conversion = convert(config.expanduser(), ranks, objective)
    show("\n".join(conversion.account))
    for note in conversion.notes:
        show(note, "yellow")
    _print_on_rank0([conversion.recipe])


def _print_on_rank0(lines: list[str]) -> None:
    rank = task.rank if (task := environment.slurm_task()) else int(os.environ.get("RANK", "0"))
    if rank == 0:
        print("\n".join(lines).rstrip("\n"))


def _read_recipe(arguments: list[str] | None, trains: bool = False) -> "Recipe":
    from plait.training.recipes import read_recipe
    from plait.training.typos import refuse_typos

    recipe = read_recipe(*_split_arguments(arguments))
    if not _is_a_rank():  # not every machine of a job needs every file
        refuse_typos(recipe, runs_all_code=trains)
    return recipe


def _read_trained_recipe(arguments: list[str] | None) -> "tuple[Recipe, ModelSection | None]":
    from plait.training.run.resume import read_trained_recipe
    from plait.training.typos import refuse_typos

    recipe, initial_model = read_trained_recipe(*_split_arguments(arguments))
    refuse_typos(recipe, runs_all_code=False)
    return recipe, initial_model


def _split_arguments(arguments: list[str] | None) -> tuple[Path | None, list[str]]:
    if arguments and ("=" not in arguments[0] or os.path.exists(arguments[0])):  # noqa: PTH110
        return Path(arguments[0]), arguments[1:]
    return None, arguments or []


@contextmanager
def _errors_as_exit_codes() -> Iterator[None]:
    from plait.cli.display import console, set_up_logging, show

    set_up_logging()
    try:
        yield
    except KeyboardInterrupt as error:
        console().show_cursor()  # the rank that hid it was killed
        show("Interrupted.")
        _exit_for(error, INTERRUPTED)
    except Exception as error:
        if _should_show_error():
            console().show_cursor()
            show(f"error: {error}" if isinstance(error, PlaitError) else format_traceback(error), "red")
        _exit_for(error, 2 if isinstance(error, Refusal) else 1)


def _exit_for(error: BaseException, code: int) -> NoReturn:
    if _is_a_rank():
        from plait.distributed import job

        job.fail(error, code, waits_for_a_save=code != INTERRUPTED)
    raise typer.Exit(code) from None


def _is_a_rank() -> bool:
    return environment.has_rank_variables() or environment.slurm_task() is not None


def _should_show_error() -> bool:
    if not _is_a_rank():
        return True
    from plait.distributed import job  # it loads torch, which a refusal outside a job needn't wait for

    return job.should_show_error()


def main() -> None:
    reexec_with_malloc_tunables()
    try:
        with keep_imports_frozen():
            app(prog_name="plait")
    except SystemExit as end:
        if end.code == INTERRUPTED:
            os._exit(INTERRUPTED)  # Python would wait for a save that is under way
        if not end.code and _is_a_rank():
            from plait.distributed import job

            job.leave(patience=_SECONDS_FOR_THE_REPORT)
        if end.code:  # Python would wait for ever for the threads of a reward that hangs
            timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [end.code if isinstance(end.code, int) else 1])
            timer.daemon = True
            timer.start()
        raise
