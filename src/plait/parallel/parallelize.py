"""`parallelize`: the ordered transforms that turn a whole model into one rank's share of it.

The engine runs them on the meta device, before it loads weights. The probe runs the same list on a tiny model with
threads for ranks, and checks that the loss and the gradients stay what they were. A new entry is thus probed too.
The probe has one data rank and runs on the CPU, so FSDP, quantization, compile and the GPU's kernels are left to
`plait check`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from plait import fast_paths
from plait.compat import experts as hf_experts
from plait.config.layout import Layout, tensor_mesh_shape
from plait.distributed.mesh import CONTEXT_AXES, FSDPAxes, Mesh
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.recurrent.intercept import intercept_scans, keeping_sequences
from plait.kernels.uploads import avoid_scalar_uploads
from plait.models.experts import find_experts
from plait.models.quantization.qlora import Quantization
from plait.models.tokenwise import find_tokenwise
from plait.models.vision import get_vision, is_vision, set_attention
from plait.parallel.activation_offload import ActivationOffload
from plait.parallel.compile import compile_blocks
from plait.parallel.context.apply import ContextParallel, ContextSplit
from plait.parallel.expert import shard_experts
from plait.parallel.fsdp import DataParallel
from plait.parallel.fuse import fuse_modules, fuse_pointwise, should_fuse_adapters, should_fuse_pointwise, stock_modules
from plait.parallel.images import TOKENS_PER_CALL, ImageEncoder
from plait.parallel.linear import WeightGradStore, enable_onednn, fuse_adapters
from plait.parallel.model import CausalLMWithLoss, ModelWithLoss
from plait.parallel.pipeline.stage import StageDeps, StagePartition, keep_own_stages
from plait.parallel.quantize import quantize_weights
from plait.parallel.recompute import checkpoint_modules
from plait.parallel.replace import Architecture, EditedModel, ModuleMap, enable_trainable_tokens
from plait.parallel.routers import Routers
from plait.parallel.sharding import ReplicaSync, ShardingTable
from plait.parallel.tensor.apply import TensorParallel
from plait.parallel.tensor.sharder import Sharder
from plait.parallel.tensor_nd.apply import TensorParallelND
from plait.parallel.tensor_nd.matmul import TensorMesh
from plait.parallel.tiling import tile_modules
from plait.plan.edits import Edits, Recompute
from plait.plan.plan import of_kind


@dataclass(frozen=True)
class ParallelConfig:
    """All that the transforms go by. Every choice in it has been made beforehand, by the layout, plan and probe."""

    mesh: Mesh
    layout: Layout
    dtype: torch.dtype
    edits: Edits = ()
    attention: str = "eager"
    backbone: str | None = None
    experts: str = "eager"
    split_points: list[int] = field(default_factory=list)
    """How many layers lie before each pipeline stage but the first."""
    stage_deps: StageDeps = field(default_factory=StageDeps)
    context: ContextSplit = field(default_factory=ContextSplit)
    tiled: frozenset[str] = frozenset()
    """The classes of the modules that `layout.tile_tokens` applies to."""
    only_at_targets: frozenset[str] = frozenset()
    """The linear layers whose outputs count only at the tokens before targets, by their names in the last layer."""
    block_parameters: int = 0
    """The size of the blocks, which decides what is worth fusing. A check's tiny model gets the full one's."""
    dropout: bool = True
    compile: bool = False
    in_fp32: Collection[str] = ()
    """The names of the tensors that are never cast to `dtype`."""
    quantization: Quantization | None = None
    image_tokens_per_call: int = TOKENS_PER_CALL


@dataclass
class ParallelModel:
    """One rank's share of a model. The transforms edit it in place."""

    config: ParallelConfig
    root: ModelWithLoss
    modules: ModuleMap
    architecture: Architecture
    table: ShardingTable
    partition: StagePartition
    schedule: str
    weight_grads: WeightGradStore | None = None
    activation_offload: ActivationOffload | None = None
    placeholders: set[torch.Tensor] = field(default_factory=set)
    """The tensors that stand in for those of other ranks' pipeline stages, and need no storage."""
    unit_axes: dict[nn.Module, FSDPAxes] = field(default_factory=dict)
    """The modules that FSDP shards over only some of the data-parallel axes."""
    tokenwise: list[nn.Module] = field(default_factory=list)
    """The modules that seem to work on each token alone, if tiling or compile will ask for them."""
    data_parallel: DataParallel = field(init=False)
    replicas: ReplicaSync = field(init=False)

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.modules[name] for name in self.partition.layers]


def parallelize(edited: EditedModel, config: ParallelConfig) -> ParallelModel:
    """Apply every transform to `edited`, in place. Each does nothing unless `config` asks for it."""
    transforms: list[Callable[[ParallelModel, ParallelConfig], None]] = [
        # These only set attributes, or fields of a layer's `LinearForward`, and could stand anywhere before FSDP.
        set_execution,
        defer_weight_grads,
        # This judges a layer by the size of its whole weight, so that all tensor-parallel ranks choose alike.
        use_fast_kernels,
        # This shards weights under their original names, so it precedes whatever merges or moves them.
        apply_tensor_parallel,
        # This puts its hooks inside and around those of tensor parallel, which then sees only a shard of each sequence.
        apply_context_parallel,
        # This takes whole experts from those shards, which every tensor-parallel rank has for each expert.
        apply_expert_parallel,
        # This catches a look-up after tensor parallel has turned it into one in this rank's vocabulary shard.
        apply_trainable_tokens,
        # This concatenates the local shards, so that each rank keeps its own heads of each projection.
        apply_fusions,
        # This packs the local weights, whose shapes are now final.
        apply_quantization,
        # This leaves out the layers and norms whose products or statistics the transforms above have moved.
        use_eager_kernels,
        # This takes the routers' logits from behind tensor parallel's hooks.
        watch_routers,
        # This traces all that the transforms above have put inside a block.
        apply_compile,
        # This lies around a module's compiled forward, which so runs on each tile.
        apply_tiling,
        # This wraps the compiled forward, so that the recomputation runs compiled as well.
        apply_activation_checkpointing,
        # This drops other ranks' stages only now, since the table needs every stage's tensor-parallel shards.
        apply_pipeline,
        # FSDP shards whichever parameters are left, and its hooks must lie around all the others.
        apply_fsdp,
        # This reads from the finished table which copies of a parameter FSDP leaves out.
        sync_replicas,
    ]
    model = _wrap_in_root(edited, config)
    for transform in transforms:
        transform(model, config)
    return model


def set_execution(model: ParallelModel, config: ParallelConfig) -> None:
    """Tell the root how to run the model: with or without dropout, with which kernels, and where its head begins."""
    root = model.root
    root.has_dropout = config.dropout
    if not isinstance(root, CausalLMWithLoss):
        return
    root.backbone = config.backbone
    root.has_recurrent_layers = intercept_scans(root.model)
    set_attention(root.model, config.attention)
    if vision := get_vision(root.model):
        root.image_encoder = ImageEncoder(root.model, vision, config.dtype, config.image_tokens_per_call)
        root.hides_packing = vision.is_bidirectional and config.attention == VARLEN_ATTENTION
    for experts in find_experts(root.model).values():
        hf_experts.set_implementation(experts, config.experts)
    # Packed sequences have no mask, so transformers would take a pad or EOS token at their end for a mistake.
    for module in root.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *args, **kwargs: None


def defer_weight_grads(model: ParallelModel, config: ParallelConfig) -> None:
    if model.schedule == "zero-bubble":
        model.weight_grads = WeightGradStore(model.blocks)


def use_fast_kernels(model: ParallelModel, config: ParallelConfig) -> None:
    if not isinstance(model.root, CausalLMWithLoss):
        return
    device = config.mesh.device.type
    if device == "cpu" and config.dtype == torch.float32:
        vision = [own for name, own in model.root.model.named_modules() if is_vision(model.root.model, name)]
        enable_onednn([*model.blocks, *vision])
    if device == "cuda" and config.attention == "eager":
        for block in model.blocks:  # activation checkpointing reruns a block outside the backbone
            avoid_scalar_uploads(block)
        if config.backbone:
            avoid_scalar_uploads(model.modules[config.backbone])


def apply_tensor_parallel(model: ParallelModel, config: ParallelConfig) -> None:
    root, layout, architecture = model.root, config.layout, model.architecture
    if layout.tensor == 1 or not isinstance(root, CausalLMWithLoss):
        return
    group = config.mesh.group("tensor")
    sharder = Sharder(root, model.modules, model.table, group.rank)
    if shape := tensor_mesh_shape(layout):
        mesh = TensorMesh.of(group, shape, layout.tensor_mode == "3d")
        root.tp_state = TensorParallelND(sharder, mesh, architecture.hidden_size).apply(config.edits, architecture.head)
    else:
        sequence_blocks = architecture.blocks if layout.sequence_parallel else []
        root.tp_state = TensorParallel(sharder, group, sequence_blocks).apply(config.edits, architecture.head)


def apply_context_parallel(model: ParallelModel, config: ParallelConfig) -> None:
    if config.layout.context > 1 and isinstance(root := model.root, CausalLMWithLoss):
        blocks = {name: model.modules[name] for name in model.architecture.blocks}
        root.token_sharder = ContextParallel(root.model, blocks, config.mesh.group(*CONTEXT_AXES), config.context)


def apply_expert_parallel(model: ParallelModel, config: ParallelConfig) -> None:
    if config.layout.expert > 1:
        model.unit_axes |= shard_experts(model.root, model.table, config.mesh)


def apply_trainable_tokens(model: ParallelModel, config: ParallelConfig) -> None:
    enable_trainable_tokens(model.root, config.mesh.device)


def apply_fusions(model: ParallelModel, config: ParallelConfig) -> None:
    fuse_modules(config.edits, model.root, model.modules, model.table)


def apply_quantization(model: ParallelModel, config: ParallelConfig) -> None:
    if config.quantization:
        quantize_weights(model.root, model.table, config.quantization, config.mesh.rank, config.dtype)


def use_eager_kernels(model: ParallelModel, config: ParallelConfig) -> None:
    """A compiler makes its own fusions, and would need a further graph for a last layer that differs from the rest."""
    if config.compile or not isinstance(model.root, CausalLMWithLoss):
        fast_paths.applies(FastPath.LAST_LAYER_AT_TARGETS, "the blocks are compiled")
        return
    modules = list(dict.fromkeys(stock_modules(model.blocks)))
    device, size = config.mesh.device.type, config.block_parameters
    if should_fuse_adapters(device, bool(_checkpointed_modules(model)), size):
        fuse_adapters(modules)
    if should_fuse_pointwise(device, config.dtype, size):
        fuse_pointwise(modules)
    for name in sorted(config.only_at_targets):
        model.root.only_at_targets.append(model.modules[model.architecture.layers[-1]].get_submodule(name))


def watch_routers(model: ParallelModel, config: ParallelConfig) -> None:
    root, architecture = model.root, model.architecture
    if isinstance(root, CausalLMWithLoss) and (architecture.moe_layers or architecture.routers):
        root.routers = Routers(
            {model.modules[layer.router]: layer for layer in architecture.moe_layers},
            {model.modules[name]: index for name, index in architecture.routers.items()},
            [model.modules[name] for name in architecture.blocks],
            config.mesh.group("tensor"),
        )


def apply_compile(model: ParallelModel, config: ParallelConfig) -> None:
    if not config.compile:
        return
    layout, split = config.layout, config.context
    # Tiles and the hooks that shard or gather a module's tokens go by lengths, which a graph must not.
    has_sharding_hooks = layout.context > 1 and (split.gathered or not split.shards_inputs)
    compile_blocks(
        model.blocks,
        only=set(model.tokenwise) if has_sharding_hooks or _tiled_modules(model) else None,
        checkpointed=set(_checkpointed_modules(model)),
        in_pieces=layout.tensor * layout.context * layout.expert > 1 or model.weight_grads is not None,
        sequence_shards=layout.tensor if layout.sequence_parallel else 1,
    )


def apply_tiling(model: ParallelModel, config: ParallelConfig) -> None:
    if config.layout.tile_tokens:
        tile_modules(_tiled_modules(model), config.layout.tile_tokens, model.root.upcast_dtype)


def _tiled_modules(model: ParallelModel) -> list[nn.Module]:
    tiled = model.config.tiled if model.config.layout.tile_tokens else ()
    return [module for module in model.tokenwise if type(module).__name__ in tiled]


def apply_activation_checkpointing(model: ParallelModel, config: ParallelConfig) -> None:
    if modules := _checkpointed_modules(model):
        is_probed = isinstance(model.root, CausalLMWithLoss)
        may_save = config.attention == VARLEN_ATTENTION and not config.layout.recompute_attention
        save_attention = may_save and flash.can_save_output(config.mesh.device, config.dtype)
        if config.layout.offload_activations:
            model.activation_offload = offload = ActivationOffload(config.mesh.device)
            model.root.register_forward_pre_hook(lambda *_: offload.begin_forward())
        with keeping_sequences(modules if is_probed and model.root.has_recurrent_layers else []):
            checkpoint_modules(
                modules, model.root.upcast_dtype, not is_probed, save_attention, model.activation_offload
            )


def _checkpointed_modules(model: ParallelModel) -> list[nn.Module]:
    return [model.modules[name] for name, edit in of_kind(model.config.edits, Recompute) if edit.on]


def apply_pipeline(model: ParallelModel, config: ParallelConfig) -> None:
    model.placeholders = keep_own_stages(model.root, model.table, model.partition, config.mesh, config.dtype)


def apply_fsdp(model: ParallelModel, config: ParallelConfig) -> None:
    units = [model.modules[name] for name in model.architecture.blocks]
    model.data_parallel = DataParallel(
        model.root,
        units,
        model.placeholders,
        model.table,
        config.mesh,
        config.layout,
        config.dtype,
        config.in_fp32,
        model.unit_axes,
    )


def sync_replicas(model: ParallelModel, config: ParallelConfig) -> None:
    model.replicas = ReplicaSync(model.root, model.table, config.mesh)


def _wrap_in_root(edited: EditedModel, config: ParallelConfig) -> ParallelModel:
    hf_model, architecture = edited.tree["model"], edited.architecture
    root_class = ModelWithLoss if isinstance(hf_model, nn.Sequential) else CausalLMWithLoss
    root = root_class(hf_model, dict(edited.tree["heads"].items()), config.dtype)
    blocks = architecture.layers if config.split_points else architecture.blocks
    partition = StagePartition(blocks, config.split_points, config.stage_deps)
    table = edited.replicated_table(config.mesh.shape)
    schedule = config.layout.pipeline_schedule if config.layout.pipeline > 1 else "1f1b"
    model = ParallelModel(config, root, edited.modules, architecture, table, partition, schedule)
    if config.tiled or config.compile:  # before the transforms, which move weights
        model.tokenwise = list(dict.fromkeys(map(hf_model.get_submodule, find_tokenwise(hf_model))))
    return model
