"""The embedding that shares its gradient with the head, in models that treat its rows in their own way."""

import pytest
import torch
from torch import nn

from plait.kernels.lm_head import share_tied_gradient


def scaled_in_place(table, tokens):
    return table(tokens).mul_(3)


def also_without_gradient(table, tokens):
    rows = table(tokens)
    with torch.no_grad():
        scale = table(tokens).norm()
    return rows / scale


@pytest.mark.parametrize("embed", [scaled_in_place, also_without_gradient])
def test_the_weight_gets_both_gradients(embed):
    table, head, tokens = nn.Embedding(5, 3), nn.Linear(3, 5), torch.tensor([[1, 2, 1]])
    head.weight = weight = table.weight
    expected = torch.autograd.grad((embed(table, tokens) @ weight.T).square().sum(), weight)
    with share_tied_gradient(table, head) as aliases:
        rows = embed(table, tokens)
    torch.testing.assert_close(torch.autograd.grad((rows @ aliases[weight].T).square().sum(), weight), expected)
