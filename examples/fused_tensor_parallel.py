"""Shard GPT-Neo with an explicit tensor-parallel plan, which also fuses Q, K and V, and the MLP's bias with its GELU.

plait train model.name=EleutherAI/gpt-neo-125m model.plan=examples/fused_tensor_parallel.py:edit \
    data.train=examples/ropework.jsonl layout.data=2 layout.zero=1 layout.tensor=2
"""


def attention(plan):
    heads = plan.config.num_heads
    plan["*.attention.[qkv]_proj"].split("weight", dim=0, heads=heads)
    plan["*.attention.out_proj"].split("weight", dim=1, heads=heads)
    plan["*.attention"].sync("input", "backward").sync("output", "forward")
    plan["*.attention"].fuse("q_proj", "k_proj", "v_proj")


def mlp(plan):
    plan["*.mlp.c_fc"].split("weight", dim=0)  # column-parallel; the bias is sharded too
    plan["*.mlp.c_proj"].split("weight", dim=1)  # row-parallel; the bias is replicated, and added once
    plan["*.mlp"].sync("input", "backward").sync("output", "forward")
    plan["*.mlp"].fuse("c_fc", "act")


def vocabulary(plan):
    plan["transformer.wte"].split("weight", dim=0).sync("output", "forward")
    plan["lm_head"].split("weight", dim=0).sync("input", "backward")  # the loss is vocabulary-parallel


def edit(plan):
    attention(plan)
    mlp(plan)
    vocabulary(plan)
