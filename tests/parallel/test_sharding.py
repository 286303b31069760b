"""The mesh's axes are data, the table stores shards by coordinate, and tensors move between shards and one owner."""

from contextlib import contextmanager
from functools import partial, partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from plait.distributed import mesh as meshes
from plait.distributed.mesh import Axis, FSDPAxes, Mesh, MeshShape, axes_of
from plait.distributed.sync import all_gather_call
from plait.parallel import redistribute, sharding
from plait.parallel.fsdp import DataParallel
from plait.parallel.sharding import ParamSpec, local_tensor, shard_by_fsdp
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_replicas_are_bit_equal,
    assert_same_weights,
    on_ranks,
    train_reference,
)

CPU = torch.device("cpu")


def spec_of(shape, mesh, name="weight", dtype=torch.float32):
    return ParamSpec.replicated([name], torch.empty(shape, dtype=dtype, device="meta"), name, True, mesh)


def test_shards_that_overlap_unevenly_make_chunks_with_one_owner_each():
    spec = spec_of((6, 5), MeshShape(tensor=2)).split("tensor", 0, lambda index: [range(2 * index, 2 * index + 4)])
    found = [
        (chunk.region.start[0], chunk.owner, {rank: local.start[0] for rank, local in chunk.holders.items()})
        for chunk in spec.chunks
    ]
    assert found == [(0, 0, {0: 0}), (2, 0, {0: 2, 1: 0}), (4, 1, {1: 2})]
    assert spec.partial_axes == {"tensor"}


@pytest.mark.parametrize(
    "layout", [Layout(data=128, tensor=8, zero=3), Layout(data=8, replicas=2, tensor=8, pipeline=16, zero=3)], ids=str
)
def test_the_table_of_llama_405b_on_1024_ranks_is_small(layout):
    mesh, width = Mesh(axes_of(layout), 777, CPU), 16384
    weights = [((width, width), 0), ((1024, width), 0), ((1024, width), 0), ((width, width), 1)]
    weights += [((53248, width), 0), ((53248, width), 0), ((width, 53248), 1), ((width,), None), ((width,), None)]
    table = []
    for block in range(126):
        for shape, dim in weights:
            spec = spec_of(shape, mesh.shape)
            if dim is not None:
                spec = spec.split("tensor", dim, lambda index, n=shape[dim] // 8: [range(index * n, index * n + n)])
            table += shard_by_fsdp([spec.restrict("pipeline", [block * layout.pipeline // 126])], mesh.fsdp_axes)[0]
    placements = {spec.placement for spec in table}
    assert sum(len(shards) for placement in placements for shards in placement.shards.values()) < 6000
    for spec in table[:9]:
        assert sum(chunk.region.numel for chunk in spec.chunks) == torch.Size(spec.shape).numel()


def test_the_views_follow_from_a_new_row():
    """The made-up axis divides each sample's work: its ranks get the same batch, and each has a term of the loss."""
    *outer, tensor = axes_of(Layout(data=2, tensor=2, pipeline=2, zero=3))
    mesh = Mesh([*outer, Axis("made_up", 3, fsdp="shard"), tensor], 21, CPU)
    assert {axis for axis, index in mesh.coordinate.items() if index} == {"pipeline", "dp_shard", "made_up", "tensor"}
    assert (mesh.size, mesh.data_size, mesh.data_rank) == (24, 2, 1)
    assert mesh.fsdp_axes == (("dp_replicate",), ("dp_shard", "expert", "context", "context_expert", "made_up"))
    assert mesh.loss_ranks == tuple(range(12, 24, 2))
    (spec,), _ = shard_by_fsdp([spec_of((11, 4), mesh.shape)], mesh.fsdp_axes)
    assert [spec.shards_of(rank)[0].region.size[0] for rank in mesh.loss_ranks] == [2, 2, 2, 2, 2, 1]


@contextmanager
def made_up_axis(mlp_axes):
    """Four data ranks lie on two axes, and each MLP may be an FSDP unit on a mesh of its own."""

    def with_new_row(layout):
        pipeline, replicate, shard, *inner = axes_of(layout)
        halves = [Axis(name, 2, splits_batch=True, fsdp="shard") for name in ("made_up", shard.name)]
        return (halves[0], pipeline, replicate, halves[1], *inner)

    def with_own_meshes(self, init, root, blocks, *args):
        init(self, root, blocks, *args[:-1], {block.mlp: mlp_axes for block in blocks if mlp_axes})

    with (
        mock.patch.object(meshes, "axes_of", with_new_row),
        mock.patch.object(DataParallel, "__init__", partialmethod(with_own_meshes, DataParallel.__init__)),
    ):
        yield


def test_a_made_up_axis_and_units_with_meshes_of_their_own_train_as_one_process():
    model, batches = tiny("llama", torch.float64), [ragged(seed=seed) for seed in range(2)]

    def train(zero, mlp_axes):
        with made_up_axis(mlp_axes):
            layout = Layout(data=4, zero=zero, micro_batch_tokens=16)
            engine = plait.Engine(model, layout=layout, optimizer=adamw, clip=0.1, precision="fp64", device="cpu")
        for batch in batches:
            engine.step(batch)
        spec = engine._model.table["model.layers.0.mlp.up_proj.weight"]
        found = len(spec.chunks), set(spec.partial_axes), assert_replicas_are_bit_equal(engine) > 0
        return found, engine.full_state_dict()

    cases = [(3, None), (2, FSDPAxes(("dp_shard",), ("made_up",))), (3, FSDPAxes((), ("dp_shard",)))]
    found, weights = zip(*on_ranks(4, lambda: [train(*case) for case in cases]), strict=True)
    assert found == ((4, set(), False), (2, set(), True), (2, {"made_up"}, True))
    expected = train_reference(model, batches, clip=0.1)
    for own in weights:
        assert_same_weights(own, expected)


@pytest.mark.parametrize(
    "layout",
    [Layout(tensor=2, data=2, zero=3), pytest.param(Layout(tensor=2, pipeline=2), marks=pytest.mark.sweep)],
    ids=["zero", "pipe"],
)
def test_replicas_get_the_first_ones_values_in_bounded_buckets(layout):
    model = tiny("llama", torch.float64)

    def broadcast(most):
        with mock.patch.object(sharding, "BROADCAST_BYTES", most):
            engine = plait.Engine(model, layout=layout, optimizer=adamw, precision="fp64", device="cpu")
        sync = engine._model.replicas
        for replica in (replica for bucket in sync._buckets for replica in bucket):
            local_tensor(sync._root, replica.spec)[replica.local.index] += dist.get_rank()
        with bytes_sent_to_others() as sent:
            sync.broadcast_params()
        assert assert_replicas_are_bit_equal(engine)
        return sent

    def compare():
        whole, small = broadcast(sharding.BROADCAST_BYTES), broadcast(40)
        assert len(whole) == 1 < len(small)
        assert max(small) <= 40
        assert sum(small) == sum(whole)

    on_ranks(4, compare)


@contextmanager
def bytes_sent_to_others():
    sent, all_to_all = [], dist.all_to_all_single

    def counted(incoming, outgoing, receive_bytes, send_bytes):
        sent.append(sum(send_bytes) - send_bytes[dist.get_rank()])
        all_to_all(incoming, outgoing, receive_bytes, send_bytes)

    with mock.patch.object(dist, "all_to_all_single", counted), mock.patch.object(dist, "all_reduce", None):
        yield sent


def test_tensors_go_to_their_owners_and_back_under_all_axes():
    """Nothing divides evenly, the head is tied across stages, key-value heads are shared, and layers are fused."""
    sizes = {"hidden_size": 18, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 7}
    llama = tiny("llama", tie_word_embeddings=True, **sizes)
    for dtype in (torch.int16, torch.bool):  # which the backends lack, or can't add
        llama.model.register_buffer(str(dtype)[6:], torch.arange(5).to(dtype))
    cases = [
        (llama, Layout(data=2, tensor=2, pipeline=2, zero=3), None),
        (llama, Layout(data=4, replicas=2, pipeline=2, zero=1), None),
        (llama, Layout(data=2, tensor=4, tensor_mode="2d", zero=0), None),
        (tiny("gpt_neo"), Layout(data=4, tensor=2, zero=3), fused_plan),
    ]

    def round_trip(model, layout, plan):
        engine = plait.Engine(model, layout=layout, plan=plan, optimizer=adamw, device="cpu")
        mesh, local = engine._mesh, partial(local_tensor, engine._model.root)
        specs = [spec for spec in engine._model.table.values() if spec.saved]
        owners = {spec.name: number % mesh.size for number, spec in enumerate(specs)}

        def owner(spec):
            return owners[spec.name]

        with bytes_sent_to_others() as sent:
            wholes = redistribute.gather(specs, local, mesh, owner)
        stored = model.state_dict()
        assert_bit_equal(wholes, {name: stored[name] for name in owners if owners[name] == mesh.rank})
        at_home = sum(
            local(spec)[own.local.index].nbytes
            for spec in specs
            if spec.name in wholes
            for own in spec.owned_by(mesh.shape.rank_of(spec.placement.project(mesh.coordinate)))  # its replica's
        )
        assert sum(all_gather_call("test", lambda: sum(sent) + at_home)) == sum(stored[name].nbytes for name in owners)

        redistribute.scatter(specs, {name: whole.flip(0) for name, whole in wholes.items()}, local, mesh, owner)
        for spec in specs:
            for region, own in spec.shards_of(mesh.rank):
                assert torch.equal(local(spec)[own.index], stored[spec.name].flip(0)[region.index]), spec.name
        assert_bit_equal(engine.full_state_dict(), {name: value.flip(0) for name, value in stored.items()})

    on_ranks(8, lambda: [round_trip(*case) for case in cases])
