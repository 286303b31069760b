"""How many ranks lie on each axis, and the memory options."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from plait.errors import Refusal


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where numbers live. No field changes what they are. A field left at `None` is chosen by rule.

    Args:
        data: data-parallel ranks in all; by default the ranks left over.
        zero: 0 shards nothing, 1 the optimizer state, 2 gradients too, 3 parameters too.
        replicas: the data ranks form this many groups, each sharding within itself.
        recompute: the share of blocks whose activations are recomputed in backward, 0 to 1.
        micro_batch_tokens: most tokens in one forward pass; a longer row goes alone.
    """

    data: int | None = None
    zero: int | None = None
    replicas: int = 1
    recompute: float | None = None
    micro_batch_tokens: int | None = None

    def __post_init__(self) -> None:
        for key, example in (("data", 2), ("replicas", 1), ("micro_batch_tokens", 2048)):
            value = getattr(self, key)
            chosen = value is None and getattr(Layout, key) is None
            if not chosen and (type(value) is not int or value < 1):
                raise Refusal(f"layout.{key} is {value!r}; it takes a whole number from 1, such as {example}.")
        if self.zero is not None and (type(self.zero) is not int or not 0 <= self.zero <= 3):
            raise Refusal(f"layout.zero is {self.zero!r}; it takes 0, 1, 2 or 3.")
        share = self.recompute
        if share is not None and not (isinstance(share, Real) and 0 <= share <= 1):
            raise Refusal(f"layout.recompute is {share!r}; it takes a share from 0 to 1, such as 0.5.")
        if self.data is not None and self.data % self.replicas:
            divisors = ", ".join(str(count) for count in range(1, self.data + 1) if self.data % count == 0)
            raise Refusal(
                f"layout.replicas={self.replicas} doesn't divide the {self.data} data ranks. "
                f"Set layout.replicas to one of {divisors}."
            )

    @property
    def ranks(self) -> int:
        """The ranks that this layout names; the fewest that it can run on, if `data` is left open."""
        return self.data or self.replicas

    def on(self, ranks: int) -> Self:
        """This layout on a job of `ranks` ranks."""
        if self.data is not None and self.data != ranks:
            raise Refusal(
                f"layout.data={self.data} needs {self.ranks} ranks, but this job has {ranks}. "
                f"Set layout.data={ranks}, or start {self.ranks} ranks with plait.launch or torchrun."
            )
        return replace(self, data=ranks)
