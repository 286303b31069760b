"""What a plan can say, what it is refused for, and that its edits leave the numbers as they are."""

import functools
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.plan.plan import edits, recomputed
from plait.resolve.plan import default_plan
from plait.resolve.probe.probe import probe
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_bit_equal, assert_parity, assert_same, measure_engine, on_ranks, sgd


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(hidden)


class Gated(Wrapped):
    def __init__(self, inner):
        super().__init__(inner)
        self.gate = torch.nn.Parameter(torch.rand(1))

    def forward(self, hidden):
        return self.gate * self.inner(hidden)


def rebuilt(old):
    return torch.nn.Linear(old.in_features, old.out_features, bias=old.bias is not None)


def plan_of(model, layout, *changes):
    plan = default_plan(model, layout, "cpu")
    for change in changes:
        change(plan)
    return plan


def refusal_of_the_probe(model, layout, edit):
    with pytest.raises(plait.Refusal) as caught:
        probe(model, plan_of(model, layout, edit), layout)
    return str(caught.value)


def test_edits_in_any_order_keep_the_stock_names_values_and_ties():
    changes = [
        lambda plan: plan["model.layers.*.mlp"].replace(Wrapped),
        lambda plan: plan["model.layers.*.mlp"].recompute(),
        lambda plan: plan["*.up_proj"].replace(rebuilt).recompute(),
        lambda plan: plan["lm_head"].replace(rebuilt),
    ]
    model, layouts = tiny("llama", torch.float64), [Layout(data=2, zero=3, recompute=share) for share in (0, 0.5)]
    for layout in layouts:
        assert edits(plan_of(model, layout, *changes)) == edits(plan_of(model, layout, *reversed(changes)))
    assert_parity(model, layouts, ragged(), plan=lambda plan: [change(plan) for change in changes])


def test_new_parameters_train_and_the_export_stays_stock(tmp_path):
    def train(layout):
        engine = plait.Engine(
            tiny(), layout=layout, optimizer=sgd, plan=lambda plan: plan["*.mlp"].replace(Gated), device="cpu"
        )
        before = engine.full_state_dict()
        engine.step(ragged())
        engine.export(tmp_path)
        return before, engine.full_state_dict()

    before, after = on_ranks(2, train, Layout(data=2, zero=3))
    assert before["transformer.h.1.mlp.gate"] != after["transformer.h.1.mlp.gate"]
    stock = {name: value for name, value in after.items() if not name.endswith("gate")}
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock)
    assert_bit_equal(train(Layout())[0], before)


@pytest.mark.parametrize(("share", "blocks"), [(0, []), (0.1, [0]), (0.5, [0, 2, 4]), (1, range(6))])
def test_a_share_of_recompute_is_spread_evenly(share, blocks):
    assert recomputed(plan_of(tiny("llama", num_hidden_layers=6), Layout(recompute=share))) == [
        f"model.layers.{block}" for block in blocks
    ]


def test_a_plan_prints_as_a_table():
    def edit(plan):
        plan["model.layers.1.mlp"].replace(Wrapped).recompute()
        plan["model.layers.[12]"].recompute(False)
        plan["*.self_attn"].fuse("k_proj", "v_proj")

    assert str(plan_of(tiny("llama"), Layout(recompute=1), edit)).splitlines() == [
        "module                    edits",
        "model.layers.0            recompute",
        "model.layers.*.self_attn  fuse(k_proj, v_proj)",
        "model.layers.1.mlp        replace(Wrapped), recompute",
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["model.layer.*.mlp"], r"matches no module.*model\.layers\.\d\.mlp"),
        (lambda plan: plan["*.mlp"].replace(Wrapped).replace(Gated), "twice"),
        (lambda plan: plan["*.mlp"].replace(torch.nn.Identity()), "takes a function"),
        (lambda plan: plan["*.mlp"].replace(lambda old: None), "return an nn.Module"),
        (lambda plan: plan["*.mlp"].replace(lambda old: torch.nn.Identity()), r"drop model\.layers\.0\.mlp"),
        (lambda plan: plan["*.mlp"].recompute().recompute(False), r"twice, with recompute and with recompute\(False"),
        (lambda plan: plan["*.up_proj"].split("weight", 0).split("weight", 1), r"twice.*dim=0.*dim=1"),
        (lambda plan: plan["*.up_proj"].split("weight", 0), r"without its sync.*sync\('input', 'backward'\)"),
        (lambda plan: plan["*.down_proj"].split("weight", 1), r"without its sync.*sync\('output', 'forward'\)"),
        (lambda plan: plan["*.mlp"].sync("output", "forward"), "splits nothing in it"),
        (lambda plan: plan["*.up_proj"].split("wieght", 0), r"no parameter.*up_proj\.weight"),
        (lambda plan: plan["*.norm"].sync("inputs", "backward"), r"no parameter"),
        (lambda plan: plan["*.norm"].sync("weight", "forward"), r"parameter's name with 'backward'"),
        (lambda plan: plan["*.up_proj"].split("weight", 2), r"shape \[38, 24\]: it has no dimension 2"),
        (lambda plan: plan["*.q_proj"].split("weight", 0, heads=5), "24 numbers, which don't make 5"),
        (lambda plan: plan["*.k_proj"].split("weight", 0, heads=4, queries=6), "can't share evenly"),
        (lambda plan: plan["*.k_proj"].split(0, "weight"), "a parameter's name and a dimension"),
        (lambda plan: plan["lm_head"].split("weight", 0).sync("input", "backward"), r"tied to model\.embed_tokens"),
        (lambda plan: plan["*.up_proj"].split("weight", 0).whole(), "also keeps"),
        (lambda plan: plan["*.mlp"].fuse("up_proj"), "two or more"),
        (lambda plan: plan["*.mlp"].fuse("up_proj", "gate"), r"no module.*gate_proj"),
        (lambda plan: plan["*.mlp"].fuse("up_proj", "down_proj"), "differ in width"),
        (lambda plan: plan["*.mlp"].fuse("act_fn", "up_proj"), "one and its activation"),
        (lambda plan: plan["*.mlp"].fuse("gate_proj", "up_proj").fuse("gate_proj", "act_fn"), "gate_proj twice"),
        (lambda plan: plan["*.mlp"].fuse("up_proj", "act_fn"), r"fuse\(up_proj, act_fn\).*the loss changes"),
        (lambda plan: plan["*.layers.2.self_attn"].fuse("q_proj", "o_proj"), r"layers\.2.*one and the same input"),
    ],
)
def test_a_bad_plan_is_refused(edit, message):
    with pytest.raises(plait.Refusal, match=message):
        plait.Engine(tiny("llama"), plan=edit, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(), Layout(data=2, zero=3, tensor=2, recompute=1, sequence_parallel=True)])
def test_fusions_on_top_of_the_built_in_plan(layout):
    def edit(plan):
        plan["*.self_attn"].fuse("v_proj", "q_proj", "k_proj")
        plan["*.layers.[01].mlp"].fuse("gate_proj", "up_proj")
        plan["*.layers.2.mlp"].fuse("gate_proj", "act_fn")

    model = tiny("llama", torch.float64, num_key_value_heads=3)
    model.model.layers[0].self_attn.v_proj.weight.requires_grad_(False)
    assert_parity(model, [layout], ragged(), plan=edit)


def test_fused_siblings_take_one_product():
    def products(edit):
        engine = plait.Engine(tiny("llama"), plan=edit, device="cpu")
        with torch.profiler.profile() as profile:
            engine.evaluate(ragged())
        return sum(event.name == "aten::linear" for event in profile.events())

    assert products(None) - products(lambda plan: plan["*.self_attn"].fuse("q_proj", "k_proj", "v_proj")) == 2 * 3


def split_at_the_layers(plan, with_norms=True, queries=6):
    """As other libraries spell it: each projection has its own sync."""
    plan["*.q_proj"].split("weight", 0, heads=6).sync("input", "backward")
    plan["*.[kv]_proj"].split("weight", 0, heads=2, queries=queries).sync("input", "backward")
    plan["*.o_proj"].split("weight", 1, heads=6).sync("output", "forward")
    if with_norms:
        plan["*.[qk]_norm"].sync("weight", "backward")


def test_own_splits_take_the_place_of_the_built_in_ones():
    def edit(plan):
        assert "split(weight, dim=0, heads=2, queries=6)" in str(plan)
        split_at_the_layers(plan)
        plan["*.layers.1.mlp.up_proj"].whole()
        plan["*.layers.2.mlp"].replace(Gated)
        plan["*.layers.2.mlp.gate_proj"].replace(Wrapped)
        lines = dict(line.split(maxsplit=1) for line in str(plan).splitlines())
        assert {"model.layers.*.self_attn", "model.layers.1.mlp.down_proj"}.isdisjoint(lines)
        assert lines["model.layers.2.mlp.down_proj"] == "split(weight, dim=1)"

    def measure(layout):
        return measure_engine(tiny("qwen3", torch.float64), layout, ragged(), plan=edit, precision="fp64", device="cpu")

    def without_the_checks(plan):
        plan["*.layers.2.mlp"].replace(Gated)

    model = tiny("qwen3", torch.float64)
    alone = measure_engine(model, Layout(), ragged(), plan=without_the_checks, precision="fp64", device="cpu")
    split = on_ranks(3, measure, Layout(tensor=3))
    assert "model.layers.2.mlp.gate" in alone.gradients
    assert_same(split, alone, 1e-10)
    assert not split.warnings


def test_a_wrong_split_is_refused_by_the_probe():
    def refusal(**mistake):
        plan = functools.partial(split_at_the_layers, **mistake)
        with pytest.raises(plait.Refusal) as caught:
            plait.Engine(tiny("qwen3"), layout=Layout(tensor=3), plan=plan, device="cpu")
        return str(caught.value)

    forgotten, misaligned = on_ranks(3, lambda: (refusal(with_norms=False), refusal(queries=2)))
    assert re.search(r"gradient of model\.layers\.\d\.self_attn\.k_norm\.weight changes.*\.sync\(", forgotten)
    assert re.search(r"in model\.layers\.0\.self_attn on 3 tensor ranks", misaligned)


class Normalised(Wrapped):
    def forward(self, hidden):
        return torch.nn.functional.normalize(self.inner(hidden), dim=-1)


def test_a_built_in_split_gives_way_to_a_replacement_that_it_would_break():
    def measure(layout):
        model, edit = (
            tiny("llama", torch.float64, num_hidden_layers=2),
            lambda plan: plan["*.act_fn"].replace(Normalised),
        )
        return measure_engine(model, layout, ragged(), plan=edit, precision="fp64", device="cpu")

    split = on_ranks(2, measure, Layout(tensor=2))
    assert_same(split, measure(Layout()), 1e-10)
    assert re.search(r"Whole on every tensor rank.*: model\.layers\.\*\.mlp\. That costs .* MiB", split.warnings[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def edit(plan):\n    pass\n    plan['*.mpl'].recompute()", r"line 3: The plan selects '\*\.mpl'"),
        ("def edit(plan):\n    plan['*.mlp'].recompute(\n\nx = 1 +", r"line \d: SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("def edit(plan):\n    plan['*.mlp'].splitt()", "line 2: AttributeError"),
        ("def new(old):\n    return 1 / 0\ndef edit(plan):\n    plan['*.mlp'].replace(new)", "line 2: ZeroDivision"),
        ("def edit():\n    pass", "takes 0 positional arguments"),
        ("def other(plan):\n    pass", "no function edit. It defines: other"),
        (None, "there is no file"),
    ],
)
def test_an_error_in_a_plan_file_is_refused_with_its_line(text, message, gpt2_folder, tmp_path):
    if text is not None:
        (tmp_path / "plan.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    model = {"name": gpt2_folder, "plan": f"{tmp_path}/plan.py:edit"}
    with pytest.raises(plait.Refusal, match=message):
        plait.train({"model": model, "data.train": tmp_path / "rows.jsonl", "output.dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


class Then(torch.nn.Module):
    """With a weight that starts at zero, as adapters have."""

    def __init__(self, inner, after):
        super().__init__()
        self.inner, self.after, self.gain = inner, after, torch.nn.Parameter(torch.zeros(1))

    def forward(self, *args, **kwargs):
        output = self.inner(*args, **kwargs)
        first = output[0] if isinstance(output, tuple) else output
        first = self.after(first) + (self.gain * first).tanh()
        return (first, *output[1:]) if isinstance(output, tuple) else first


def clamped(old):
    return Then(old, lambda values: values.clamp(-10, 10))


def late_only(after):
    return lambda old: Then(old, after) if old.layer_idx > 2 else old


@pytest.mark.slow
@pytest.mark.parametrize(
    ("glob", "factory", "layers"),
    [("*.mlp", clamped, 2), ("*.down_proj", clamped, 2), ("*.self_attn", late_only(torch.tanh), 4)],
)
def test_a_wrapper_never_gets_one_term_of_a_sum(glob, factory, layers):
    model = tiny("llama", torch.float64, num_hidden_layers=layers)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= 20  # the clamp bites, as it never does on the tiny model

    def measure(layout):
        options = {"plan": lambda plan: plan[glob].replace(factory), "precision": "fp64", "device": "cpu"}
        return measure_engine(model, layout, ragged(), **options)

    expected = measure(Layout())
    for measured in on_ranks(2, lambda: [measure(Layout(tensor=2, sequence_parallel=on)) for on in (False, True)]):
        assert_same(measured, expected, 1e-10)
        assert not [each for each in measured.warnings if "tensor rank" in each]


def test_a_factory_that_changes_only_late_blocks_is_probed():
    def edit(plan):
        plan["*.self_attn"].replace(late_only(lambda values: values / values.norm(dim=-1, keepdim=True)))

    model, layout = tiny("llama", num_hidden_layers=4), Layout(tensor=4, tensor_mode="2d")
    assert "on its grid the loss changes" in refusal_of_the_probe(model, layout, edit)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(tensor=2), Layout(tensor=4, tensor_mode="2d")], ids=["1d", "2d"])
def test_blocks_after_those_that_a_plan_splits_keep_the_built_in_splits(layout):
    def edit(plan):
        plan["*.[01].mlp.[gu]*_proj"].split("weight", dim=0)
        plan["*.[01].mlp.down_proj"].split("weight", dim=1)
        plan["*.[01].mlp"].sync("input", "backward").sync("output", "forward")

    assert_parity(tiny("llama", num_hidden_layers=4), [layout], ragged(), plan=edit)


def test_token_types_beyond_the_table_are_refused_though_a_split_table_would_take_them():
    with pytest.raises(plait.Refusal, match=r"`token_type_ids` outside.*0 to 96"):
        plait.Engine(tiny(), device="cpu").evaluate(ragged((3,)) | {"token_type_ids": torch.full((1, 3), 200)})
