"""What torchrun's agent tells a process about itself. This loads no torch, so the command can ask at once."""

import os


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def torchrun_may_restart() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def has_rank_variables() -> bool:
    """Or another launcher has, which sets the same variables."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
