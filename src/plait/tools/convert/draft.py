"""The recipe in the making."""

from dataclasses import dataclass, field
from typing import Any

from plait.tools.convert.config import ConfigEntry, ForeignConfig


@dataclass
class RecipeDraft:
    configs: list[ForeignConfig]
    """The given file, and any that it refers to."""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Where the recipe may not mean the same. They become comments in it, so they never quote the config's text."""

    def set(self, key: str, value: Any, *sources: ConfigEntry) -> None:
        """A value of `None` is unknown, and sets nothing."""
        for source in sources:
            if value is not None and source.value is not None:
                source.carried_to.append(key)
            elif source.is_open:
                cause = "auto" if isinstance(source.written, str) else "known only when the file runs"
                source.drop(f"{cause}, so left to the training script; set {key}")
        if value is not None:
            self.settings[key] = value

    def carry(self, key: str, entry: ConfigEntry, default: Any = None) -> None:
        """The default is the other framework's, which is written out since plait's may differ."""
        self.set(key, entry.or_default(default), entry)

    def carry_recompute(self, switch: ConfigEntry) -> None:
        """Off means little, since a script can turn it on. plait then recomputes only if memory is short."""
        if switch.value:
            self.set("layout.recompute", 1, switch)
        else:
            switch.drop("not turned on here; plait recomputes only if memory is short")
