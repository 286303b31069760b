"""The frozen weights under an adapter, which a checkpoint needn't copy and a merge reads unrounded."""

from dataclasses import dataclass

from plait.errors import Refusal
from plait.models.source import WeightLoader
from plait.names import enclosing
from plait.plan.table import ShardingTable


@dataclass(frozen=True)
class BaseWeights:
    names: frozenset[str] = frozenset()
    """Those that lie unchanged in the model's weights files."""
    digest: str | None = None

    @classmethod
    def of(cls, source: WeightLoader, table: ShardingTable) -> "BaseWeights":
        if source.adapters is None or source.origin is None:
            return cls()
        whole = source.adapters.config.modules_to_save or ()
        frozen = [name for name, _ in source.stock.named_parameters() if not table[name].trains]
        names = frozenset(name for name in frozen if source.is_in_files(name) and not enclosing(name, whole))
        return cls(names, source.origin.digest() if names else None)


def check_base(then: str | None, now: str | None) -> None:
    if then and now and then != now:
        raise Refusal(
            "The weights files of this model's base aren't those that it was trained on. Put those back; for a hub "
            "model, set model.revision to the commit that has them. To try an adapter on the new ones, give it as "
            "model.lora.adapter. `plait export CHECKPOINT DEST` writes one."
        )
