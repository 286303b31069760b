"""GaLore and APOLLO, as a function that a converted recipe names in `optimizer.name`.

The packages of those names keep objects in their state, which no checkpoint can hold.
"""

from typing import Any

from plait.tools.convert.core import NO_SUCH_FEATURE, ForeignConfig, NonNegativeFloat, PositiveInt, RecipeDraft

_SCALES = {"galore": 2.0, "apollo": 32.0}


def carry_low_rank_optimizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Call it once the optimizer and the adapter are set."""
    for name, scale in _SCALES.items():
        if not (switch := config.read(bool, f"use_{name}")).value:
            switch.drop("turned off")
            continue
        if draft.settings.get("optimizer.name") != "adamw" or draft.has_lora:
            draft.refuse(switch, "it goes with AdamW, and without LoRA")
        own = config.with_defaults({f"{name}_rank": 16, f"{name}_update_interval": 200, f"{name}_scale": scale})
        options = {
            "rank": own.read(PositiveInt, f"{name}_rank"),
            "interval": own.read(PositiveInt, f"{name}_update_interval"),
            "scale": own.read(NonNegativeFloat, f"{name}_scale"),
        }
        if name == "apollo":
            own = own.with_defaults({"apollo_scale_type": "channel"})
            options["apollo"] = own.read_choice({"channel": "channel", "tensor": "tensor"}, "apollo_scale_type")
        function = draft.code.optimizer(low_rank_adamw, **{key: entry.value for key, entry in options.items()})
        draft.set("optimizer.name", function, switch, *options.values())
        if (layerwise := config.read(bool, f"{name}_layerwise")).value:
            draft.set("train.clip", 0, layerwise)  # it steps during backward, before a norm is known
            draft.notes.append("The optimizer steps after backward, so all gradients are held at once.")
        rules = f"{name}_target=all {name}_proj_type=std {name}_proj=random {name}_scale_front"
        draft.refuse_changes(config, {NO_SUCH_FEATURE: rules})


def low_rank_adamw(groups: Any, rank: int, interval: int, scale: float, apollo: str = "", **options: Any) -> Any:
    """AdamW that keeps the moments of each hidden matrix in `rank` directions, chosen anew every `interval` steps.

    GaLore (Zhao et al., 2024) takes the gradient's leading singular vectors, and projects the update back. APOLLO
    (Zhu et al., 2024) takes random ones, and scales the gradient as Adam has scaled each `channel` or the `tensor`.
    """
    import zlib

    import torch

    def adam(grad: Any, state: dict[str, Any], group: dict[str, Any]) -> Any:
        if "mean" not in state:
            state["mean"], state["square"] = torch.zeros_like(grad), torch.zeros_like(grad)
        state["mean"].lerp_(grad, 1 - group["betas"][0])
        state["square"].lerp_(grad.square(), 1 - group["betas"][1])
        return state["mean"] / (state["square"].sqrt() + group["eps"])

    def new_basis(grad: Any, key: str) -> Any:
        """Its rows are directions along the matrix's shorter side."""
        if apollo:
            generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
            return torch.randn(rank, min(grad.shape), generator=generator, device="cpu").to(grad) / rank**0.5
        left, _, right = torch.linalg.svd(grad, full_matrices=False)
        return (left.T if grad.shape[0] < grad.shape[1] else right)[:rank].clone(memory_format=torch.contiguous_format)

    def low_rank(grad: Any, state: dict[str, Any], group: dict[str, Any]) -> Any:
        if grad.shape[0] < grad.shape[1]:
            return low_rank(grad.T, state, group).T
        small, dim = grad @ state["basis"].T, 1 if apollo == "channel" else (0, 1)
        if not apollo:
            return adam(small, state, group) @ state["basis"] * scale
        sizes = [own.norm(dim=dim, keepdim=True) for own in (adam(small, state, group), small)]
        update = grad * (sizes[0] / (sizes[1] + 1e-8))
        if "norm" in state:  # it may grow by 1% a step
            update /= (update.norm() / (state["norm"] + 1e-8) / 1.01).clamp(min=1)
        state["norm"] = update.norm()
        return update * scale**0.5

    class LowRankAdamW(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure: Any = None) -> Any:
            for group in self.param_groups:
                for name, weight in zip(group["param_names"], group["params"], strict=True):
                    if weight.grad is not None:
                        self.update(name, weight, self.state[weight], group)

        def update(self, name: str, weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
            state.setdefault("step", 0)
            if weight.ndim == 2 and weight.role == "matrix":
                if state["step"] % interval == 0:
                    state["basis"] = new_basis(weight.grad, f"{name} {state['step']}")
                update = low_rank(weight.grad, state, group)
            else:
                update = adam(weight.grad, state, group)
            state["step"] += 1
            first, second = (1 - beta ** state["step"] for beta in group["betas"])
            weight.add_(update, alpha=-group["lr"] * second**0.5 / first).mul_(1 - group["lr"] * group["weight_decay"])

    return LowRankAdamW(groups, {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0} | options)
