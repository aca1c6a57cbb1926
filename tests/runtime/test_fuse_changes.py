"""A fused model follows each change to itself or to its model, and frees what it doesn't need."""

import copy
import functools
import gc
import pickle
import re
import weakref

import pytest
import torch
from fused_models import Calls, assert_same, assert_served, float_mlp, mlp
from support import ISAS
from tiny_networks import Network, images, quantized
from torch import nn

import torchq
from torchq._library import native

pytestmark = pytest.mark.filterwarnings("error:torchq")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def write_data(model):
    for mine, theirs in zip(model.buffers(), mlp().buffers(), strict=True):
        mine.data.copy_(theirs)


def with_lora(model):
    import peft

    config = peft.LoraConfig(target_modules="1", init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def requantize(model):
    torchq.quantize_model(torchq.dequantize_model(model), "int4")


CHANGES = {
    "load": lambda model: model.load_state_dict(mlp().state_dict()),
    "assign": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "attribute": lambda model: setattr(model[0][2], "negative_slope", 0.5),
    "one code": lambda model: model[1].matrix.codes[-1, -9:].fill_(127),
    "codes' data": lambda model: setattr(model[1].matrix.codes, "data", mlp()[1].matrix.codes),
    "all data": write_data,
    "a bias's data": lambda model: model[1].bias.data[-1].add_(1),
    "a scale's data": lambda model: model[1].matrix.scale.data[-1].mul_(3),
    "a norm's data": lambda model: model[0][1].weight.data[-8:].mul_(3),
    "module": lambda model: model[0].__setitem__(2, nn.Tanh()),
    "append": lambda model: model.append(nn.Sigmoid()),
    "remove": lambda model: model[0].pop(1),
    "class": lambda model: setattr(model[0][2], "__class__", nn.Tanh),
    "forward": lambda model: setattr(model[0][2], "forward", torch.sin),
    "hook": lambda model: model.register_forward_hook(lambda module, x, y: y * 2),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda module, x: x[0].abs()),
    "lora": with_lora,
    "requantize": requantize,
}


@pytest.mark.parametrize("through", ["model", "model, which then goes", "copy", "copy alone"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_in_the_next_call(change, through):
    model, x = mlp(), torch.randn(5, 64)
    reference, fused = copy.deepcopy(model), torchq.fuse(model, x)
    if through == "copy alone":
        del model
    before = fused(x)
    torch.manual_seed(1)
    CHANGES[change](reference)
    torch.manual_seed(1)
    CHANGES[change](model if through.startswith("model") else fused)
    if through == "model, which then goes":
        del model
    assert (reference(x) - before).abs().max() > 0.02
    assert_served(fused, reference, x)
    torch.testing.assert_close(fused.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("keeps_model", [False, True])
def test_an_uncounted_write_to_a_few_codes_is_followed(keeps_model):
    model, x = mlp(), torch.randn(5, 64)
    reference, fused = copy.deepcopy(model), torchq.fuse(model, x)
    if not keeps_model:
        del model
    before = fused(x)
    for each in (reference, fused):
        each[1].matrix.codes.data[-1, -9:] = 127
    assert (reference(x) - before).abs().max() > 0.02
    assert_served(fused, reference, x)


def test_a_change_to_the_model_is_saved_before_any_call():
    model, x = mlp(), torch.randn(5, 64)
    first, second = torchq.fuse(model, x), torchq.fuse(model, x)
    requantize(model)
    torch.testing.assert_close(first.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same(copy.deepcopy(second)(x), model(x))


@pytest.mark.parametrize("through", ["model", "copy"])
def test_an_inner_hook_runs_in_each_call_until_it_is_removed(through):
    model, x, seen = mlp(), torch.randn(5, 64), []
    fused = torchq.fuse(model, x)
    norm = (model if through == "model" else fused)[0][1]
    with (
        norm.register_forward_hook(lambda module, x, y: seen.append(y)),
        pytest.warns(UserWarning, match=r"0\.1 has a hook") as warned,
    ):
        fused(x), fused(x)
    assert len(seen) == 2 and len(warned) == 1
    assert_served(fused, model, x)


def test_a_cast_of_the_copy_leaves_the_model_as_it_was():
    model, x = mlp(), torch.randn(5, 64)
    expected, fused = model(x), torchq.fuse(model, x)
    graphs = list(fused.forward.graphs)
    assert_served(fused.to("cpu").float(), model, x)
    assert fused.forward.graphs == graphs
    assert fused.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(model(x), expected)


def test_a_hook_for_loading_is_given_the_copy():
    model, seen = mlp(), []
    model.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    model = torchq.fuse(model)
    model.load_state_dict(mlp().state_dict())
    assert seen == [model]


@pytest.mark.parametrize("through", ["model", "copy"])
def test_adapters_are_switched_disabled_and_merged(through):
    import peft

    def config():
        return peft.LoraConfig(target_modules="1", init_lora_weights=False)

    model, x = peft.get_peft_model(mlp(), config()).eval(), torch.randn(5, 64)
    model.add_adapter("other", config())
    reference, fused = copy.deepcopy(model), torchq.fuse(model, x)
    changed, first = model if through == "model" else fused, model(x)
    changed.set_adapter("other"), reference.set_adapter("other")
    assert_served(fused, reference, x)
    with changed.disable_adapter(), reference.disable_adapter():
        assert_served(fused, reference, x)
    assert_served(fused, reference, x)
    for each in (changed, reference):
        torchq.dequantize_model(each).merge_adapter()
    assert_same(fused(x), reference(x))
    assert_same(model(x), first if through == "copy" else reference(x))


@pytest.mark.torchscript
def test_a_scripted_child_runs_as_it_is():
    model, x = mlp().append(torch.jit.script(nn.ReLU(inplace=True))), torch.randn(5, 64)
    with pytest.warns(UserWarning, match="2 is TorchScript"):
        fused = torchq.fuse(model, x)
    assert_same(fused(x), model(x))
    assert fused[0].forward.graphs


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("recipe", ["int8", "int8-static"])
def test_packed_codes_are_freed_and_come_back_exactly(recipe, isa, no_collection):
    native.use_isa(isa)
    model, x = quantized(Network(), recipe, images()), images()
    before, fused = copy.deepcopy(model.state_dict()), torchq.fuse(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected, codes = fused(x), weakref.ref(model.second[0].matrix.codes)
    gc.collect()  # The comparison has left the state dict in a cycle.
    del model
    assert torch.equal(fused(x), expected) and codes() is None
    torch.testing.assert_close(fused.state_dict(), before, rtol=0, atol=0)
    gc.collect()
    # It can still be captured again, here for another layout of arguments.
    assert torch.equal(fused(x=x), expected) and fused(images(1, 8, 8)).isfinite().all()
    codes = weakref.ref(fused.second[0].matrix.codes)
    fused(x), fused(x)
    assert codes() is None


def test_a_write_to_codes_that_were_taken_earlier_is_not_lost():
    fused, x = torchq.fuse(mlp(), torch.randn(5, 64)), torch.randn(5, 64)
    fused(x)
    state = fused.state_dict()
    fused(x), fused(x), fused(x)
    state.pop("1.matrix.codes").zero_()
    assert_same(fused(x), fused[1].bias.expand(5, 16))


def test_a_later_call_may_need_a_packed_weight_as_it_was_stored():
    model = Calls(lambda layer, x, tied=False: layer(x) @ layer.weight if tied else layer(x))
    x = torch.randn(2, 8)
    fused = torchq.fuse(copy.deepcopy(model), x)
    for tied in (False, True, False, True):
        assert_served(fused, model, x, tied)


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_deleting_a_model_frees_it_at_once(recipe, no_collection):
    x = torch.randn(5, 64)
    model = mlp(recipe)
    fused = torchq.fuse(model, x)
    fused(x), fused[0](x)
    held = [weakref.ref(each) for each in (*fused.modules(), *model.buffers(), *model.parameters())]
    del model, fused
    assert [each() for each in held] == [None] * len(held)


def test_a_forward_that_is_held_alone_works_and_follows_the_model(no_collection):
    model, x = mlp(), torch.randn(5, 64)
    forward = torchq.fuse(model).forward
    assert_same(forward(x), model(x))
    model.append(nn.Tanh())
    assert_same(forward(x), model(x))
    assert forward.graphs and forward.cause is None
    held = [weakref.ref(each) for each in (forward, *model.buffers(), *model.parameters())]
    del model, forward
    assert [each() for each in held] == [None] * len(held)


def test_a_model_that_refers_to_itself_is_collected():
    fused = torchq.fuse(mlp())
    fused.reset = fused.zero_grad
    fused(torch.randn(5, 64))
    assert fused.forward.graphs
    held = weakref.ref(fused)
    del fused
    gc.collect()
    assert held() is None


def test_a_report_says_what_is_fused_and_what_is_left():
    model = nn.Sequential(Calls(lambda layer, x: layer(x).sort().values), nn.Linear(8, 8))
    model.append(Calls(lambda layer, x: x))
    fused, x = torchq.fuse(model), torch.randn(2, 8)
    assert torchq.report(model).left_to_torch is None and "fused" not in repr(torchq.report(model))
    assert repr(torchq.report(fused)).endswith("nothing has been captured yet: call it first")
    fused(x)
    found = torchq.report(fused)
    assert [row.fused for row in found.rows] == [True, None, False]
    assert "1 of 2 quantized layers are fused, but not 2\nLeft to torch: " in repr(found)
    assert any(re.match("sort.* in .*lambda.*no such op", line) for line in found.left_to_torch)
    fused[1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="has a hook"):
        fused(x)
    assert torchq.report(fused).left_to_torch[0] == "the code of Sequential, because 1 has a hook"


def test_a_report_that_was_pickled_without_those_fields_opens():
    found = torchq.report(mlp(), float_mlp())
    text = repr(found)
    del vars(found)["left_to_torch"]
    for row in found.rows:
        del vars(row)["fused"]
    assert repr(pickle.loads(pickle.dumps(found))) == text


class Referring(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8, bias=False))
        self.second = nn.Dropout()
        self.first.sibling, self.first.outside = weakref.ref(self.second), weakref.ref(OUTSIDE)
        self.finish = functools.partial(self.dropped, gain=2)

    def dropped(self, y, gain):
        return self.second(y) * gain

    def forward(self, x):
        y = self.first(x.to(next(self.first.parameters()).dtype))
        return self.finish(self.first.outside()(self.first.sibling()(y)))


OUTSIDE = nn.Tanh()


def test_attributes_that_refer_to_the_models_modules_refer_to_the_copys():
    model, x = torchq.quantize_model(Referring()), torch.randn(2, 8)
    expected = model.eval()(x)
    fused = torchq.fuse(model.train())
    assert_same(fused(x), expected)
    del model
    gc.collect()
    assert_same([fused(x=x), copy.deepcopy(fused)(x)], [expected] * 2)


def test_a_copy_with_no_parameter_outlives_its_model():
    model = Calls(
        lambda f, x: f(x.to(next(f.parameters()).dtype)), nn.Sequential(nn.Linear(8, 8, False))
    )
    expected, model = model(x := torch.randn(2, 8)), torchq.fuse(model)
    assert_same([model(x), copy.deepcopy(model)(x)], [expected] * 2)
