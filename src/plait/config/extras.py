"""The packages that only plait's extras install."""

from importlib.util import find_spec

from plait.errors import Refusal

_EXTRAS = {"bitsandbytes": "quantize", "math_verify": "math", "wandb": "wandb"}


def is_installed(package: str) -> bool:
    # wandb leaves folders of its name behind, which Python finds as packages without an origin.
    return bool((spec := find_spec(package)) and spec.origin)


def require(package: str, needed_by: str, instead: str | None = None) -> None:
    """Refuses a missing package. `instead` is a setting that does without it."""
    if not is_installed(package):
        remedy = f"Run `pip install 'plait[{_EXTRAS[package]}]'`" + (f", or set {instead}" if instead else "")
        raise Refusal(f"{needed_by} needs {package}, which isn't installed. {remedy}.")
