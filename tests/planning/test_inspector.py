from collections import OrderedDict

import torch
from torch import nn

import calitune


def own_model():
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    return nn.Sequential(OrderedDict(body=body, top=nn.Linear(4, 2)))


def test_a_users_own_model_is_counted_by_child():
    model = own_model()
    model.body.requires_grad_(False)
    result = calitune.inspect_training(model, torch.optim.SGD(model.top.parameters(), lr=0.5))
    counts = [(s.name, s.trainable, s.frozen, s.rates) for s in result.stages]
    assert counts == [("body", 0, 24, []), ("top", 10, 0, [0.5])]
    # The classic slip: frozen parameters, but statistics that still move.
    assert result.stages[0].norms == {
        "body.1": "BatchNorm, statistics updated, scale and shift frozen"
    }
    assert result.optimizer_matches
    assert "exactly the trainable" in str(result)


def test_an_optimizer_that_is_out_of_step_is_caught():
    model = own_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.top = nn.Linear(4, 3)
    model.body[0].bias.requires_grad_(False)
    result = calitune.inspect_training(model, optimizer)
    assert not result.optimizer_matches
    assert result.missing == ["top.weight", "top.bias"]
    assert result.extra == ["body.0.bias", "2 tensors of another model"]
