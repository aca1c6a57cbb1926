"""Each layer sees what the model gives it, wherever the model keeps its state."""

import copy
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import accelerate
import pytest
import torch
from tiny_models import Mixed, relative_error, tokens
from tiny_transformers import build, hf
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights
from torchq._calibration import activations, calibrator, replay

INT4 = replace(Recipe.of("int4"), cpu_activations=None)
STATIC = Recipe(Weights("int3"), Activations(static="minmax"))
WIDTH = 32


def linears(count):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


def unlike_batches():
    """They differ in loudness and in size, so that one batch's state would spoil another."""
    return [torch.randn(rows, WIDTH) * size for rows, size in [(40, 0.1), (24, 9), (40, 1)]]


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class UNet(nn.Module):
    """Keeps its skip connections in a local variable. Subclasses keep them elsewhere."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.down, self.up = linears(2), linears(2)

    def storage(self):
        return []

    def forward(self, x):
        saved = self.storage()
        for layer in self.down:
            saved.append(x := layer(x).relu())
        for layer in self.up:
            x = layer(x) + saved.pop()
        return x


class InAList(UNet):
    def __init__(self):
        super().__init__()
        self.saved = deque()

    def storage(self):
        return self.saved


SAVED, LOCK = [], threading.Lock()


class InAGlobal(UNet):
    def storage(self):
        return SAVED


class InAClosure(UNet):
    def __init__(self):
        super().__init__()
        saved = []
        self.storage = lambda: saved


class InAttributes(UNet):
    def forward(self, x):
        self.rows = len(x)
        self.first = self.down[0](x).relu()
        self.second = self.down[1](self.first).relu()
        return self.up[1](self.up[0](self.second).view(self.rows, -1) + self.second) + self.first


class InABuffer(UNet):
    """A preallocated KV cache is written and read like this."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 40, WIDTH), persistent=False)

    def forward(self, x):
        cache = self.cache[:, : len(x)]
        for index, layer in enumerate(self.down):
            self.cache[index, : len(x)] = x = layer(x).relu()
        return self.up[1](self.up[0](x) + cache[1]) + cache[0]


class InHooks(UNet):
    def __init__(self):
        super().__init__()
        saved = []
        for down, up in zip(self.down, self.up, strict=True):
            down.register_forward_hook(lambda _, args, y: (saved.append(y.relu()), saved[-1])[1])
            up.register_forward_hook(lambda _, args, y: y + saved.pop())

    def forward(self, x):
        return nn.Sequential(*self.down, *self.up)(x)


class Saving(nn.Linear):
    def forward(self, x):
        self.saved = super().forward(x).relu()
        return self.saved


class InThinWrappers(UNet):
    def __init__(self):
        super().__init__()
        for layer in self.down:
            layer.__class__ = Saving

    def forward(self, x):
        x = self.down[1](self.down[0](x))
        return self.up[1](self.up[0](x) + self.down[1].saved) + self.down[0].saved


class UnderALock(UNet):
    def forward(self, x):
        assert LOCK.acquire(timeout=2)
        x = super().forward(x)
        LOCK.release()
        return x


KEEPERS = InAList, InAGlobal, InAClosure, InAttributes, InABuffer, InHooks, InThinWrappers


@pytest.mark.parametrize("model_class", [*KEEPERS, UnderALock])
@pytest.mark.parametrize("recipe", [INT4, STATIC], ids=["int4", "static"])
@pytest.mark.filterwarnings("error:torchq")
def test_state_gives_the_same_result_as_local_variables(model_class, recipe):
    batches = unlike_batches()
    model = torchq.quantize_model(model_class(), recipe, calibration=batches)
    assert_same_state(model, torchq.quantize_model(UNet(), recipe, calibration=batches))
    kept = (x for m in model.modules() for x in (*vars(m).values(), *m.buffers()))
    assert not any(x.requires_grad for x in kept if isinstance(x, torch.Tensor))


def test_a_cache_that_a_batch_passes_in_starts_each_run_empty():
    source, cache = build("llama"), hf.DynamicCache()
    batch = {"input_ids": tokens(), "past_key_values": cache, "use_cache": True}
    model = torchq.quantize_model(copy.deepcopy(source), "int4", calibration=[batch])
    assert cache.get_seq_length() == 0
    assert_same_state(model, torchq.quantize_model(source, "int4", calibration=[tokens()]))


class Block(nn.Module):
    """Each manner but the first keeps a replay from simply going on."""

    def __init__(self, manner):
        super().__init__()
        self.manner, self.layers = manner, linears(3)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        first, second, third = self.layers
        y = first(x)
        match self.manner:
            case "reads an item":
                y = y / y.abs().max().item()
            case "routes":
                chosen = y[:, 0].gt(y[:, 0].mean()).nonzero()[:, 0].tolist()
                return third(y.index_add(0, torch.tensor(chosen), second(y[chosen])))
            case "slices by a tensor":
                y = y + y[: y[:, :4].gt(y[:, 4:8]).sum() % 7 + 1].amax(0)
            case "uses numpy":
                y = torch.from_numpy(y.numpy() * 2)
            case "writes through numpy":
                y.detach().numpy()[:, ::2] *= 5
            case "uses a thread":
                with ThreadPoolExecutor(1) as pool:
                    y = pool.submit(lambda: y.detach().sin()).result()
            case "writes to a parameter":
                self.gain.data.copy_(y.detach().std())
                y = y / self.gain
            case "reads a weight":
                y = y + nn.functional.linear(y, first.weight)
            case "views as complex":
                torch.view_as_complex(y.unflatten(1, (-1, 2))).mul_(second(x)[:, ::2])
                return third(y)
            case "autocasts":
                with torch.autocast("cpu"):
                    y = (y @ y.T @ y).float() / 100
        return third(second(y).relu() + x)


MANNERS = ["is plain", "reads an item", "routes", "slices by a tensor", "uses numpy"]
MANNERS += ["writes through numpy", "uses a thread", "writes to a parameter", "reads a weight"]
MANNERS += ["views as complex", "autocasts"]


@torch.no_grad()
def assert_ranges_are_the_quantized_models(model, batches):
    """A static scale shows what its layer saw, and no later layer can change that."""
    reaches = Counter()

    def note(layer, args):
        reaches[layer] = max(reaches[layer], float(args[0].abs().max()))

    for layer in (m for m in model.modules() if isinstance(m, torchq.nn.Linear)):
        layer.register_forward_pre_hook(note)
    for batch in batches:
        model(batch)
    scales = [127 * float(layer.input_scale) for layer in reaches]
    assert scales and scales == pytest.approx(list(reaches.values()), rel=1e-5)


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.filterwarnings("error:torchq")
def test_each_layer_sees_the_model_with_the_earlier_ones_quantized(manner):
    model, batches = nn.Sequential(Block(manner), Block(manner)), unlike_batches()
    torchq.quantize_model(model, STATIC, calibration=batches)
    assert_ranges_are_the_quantized_models(model, batches)


def test_a_layer_whose_settings_change_with_the_batch_is_not_replayed():
    class Adaptive(nn.Sequential):
        def forward(self, x):
            self[0].dilation = self[0].padding = (1 + len(x) % 3,)
            return self[1](self[0](x.T[None])[0].T)

    model, batches = Adaptive(nn.Conv1d(WIDTH, WIDTH, 3), *linears(1)), unlike_batches()
    torchq.quantize_model(model, STATIC, calibration=batches)
    assert_ranges_are_the_quantized_models(model, batches)


def test_batches_may_call_the_layers_in_different_orders():
    class Swapping(nn.ModuleList):
        def forward(self, x):
            first, second, third = self
            return third(first(x) + second(x) if len(x) > 30 else 2 * second(x) - first(x))

    model, batches = Swapping(linears(3)), unlike_batches()
    torchq.quantize_model(model, STATIC, calibration=batches)
    assert_ranges_are_the_quantized_models(model, batches)


def test_a_layer_after_a_shared_one_sees_it_quantized_and_the_shared_one_sees_all_its_calls():
    class Twice(nn.ModuleList):
        def forward(self, x):
            first, shared, last = self
            return last(shared(x := first(x)) * shared(5 * x))

    model, batches = Twice(linears(3)), unlike_batches()
    torchq.quantize_model(model, STATIC, calibration=batches)
    assert_ranges_are_the_quantized_models(model, batches)


def test_an_encoder_sees_the_table_that_it_shares_with_a_decoder_quantized():
    class Translating(nn.ModuleList):
        def forward(self, x):
            first_table, second_table, encoder, decoder = self
            return decoder(encoder(first_table(x)) + second_table(x.flip(1)))

    model = Translating([nn.Embedding(10, WIDTH), nn.Embedding(10, WIDTH), *linears(2)])
    model[1].weight = model[0].weight
    recipe = replace(STATIC, embeddings=Weights("int3", 8))
    torchq.quantize_model(model, recipe, calibration=[tokens()])
    assert_ranges_are_the_quantized_models(model, [tokens()])


def count_runs(model):
    runs = []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize("name", ["mixed", "llama", "t5"])
def test_a_replay_is_only_a_shortcut(name, monkeypatch):
    source, batches = Mixed() if name == "mixed" else build(name), [tokens(4), tokens(3)]
    if name == "t5":
        batches = [{"input_ids": x, "decoder_input_ids": x[:, :5]} for x in batches]
    model, expected = copy.deepcopy(source), copy.deepcopy(source)
    runs, slow_runs = count_runs(model), count_runs(expected)
    torchq.quantize_model(model, "int4", calibration=batches)
    advance = replay.Replay.advance

    def only_for_the_float_model(self, stops, *, checks_guards, **options):
        return not checks_guards and advance(self, stops, checks_guards=False, **options)

    monkeypatch.setattr(replay.Replay, "advance", only_for_the_float_model)
    assert_same_state(model, torchq.quantize_model(expected, "int4", calibration=batches))
    # One run has a backward pass.
    assert len(runs) == 2 * len(batches) < len(slow_runs)


class Deep(nn.ModuleList):
    def __init__(self, depth, shape):
        super().__init__(linears(depth))
        self.shape, self.saved = shape, []

    def through(self, x):
        for layer in self:
            self.saved.append(x := layer(x))
        return sum(self.saved.pop() for _ in self)

    def forward(self, x):
        if self.shape == "casts":
            for layer in self:
                x = layer.to(x.dtype)(x)
            return x
        if self.shape == "draws":
            x = self[0](x) * torch.rand_like(x)
            return nn.Sequential(*list(self)[1:])(x)
        return self.through(x) - self.through(-x) if self.shape == "siamese" else self.through(x)


@pytest.mark.parametrize("shape", ["skips", "siamese", "draws", "casts", "offloaded"])
def test_a_layer_runs_as_often_at_any_depth(shape, monkeypatch):
    calls, counts = Counter(), []
    for layer_class in (nn.Linear, torchq.nn.Linear):

        def counting(layer, x, forward=layer_class.forward):
            calls[layer] += 1
            return forward(layer, x)

        monkeypatch.setattr(layer_class, "forward", counting)
    for depth in (2, 9):
        model = Deep(depth, shape)
        if shape == "offloaded":
            accelerate.cpu_offload(model, "cpu")
        torchq.quantize_model(model, INT4, calibration=unlike_batches())
        counts.append(calls[model[0]])
    assert counts[0] == counts[1] > 0


def test_shared_layers_whose_hessians_do_not_fit_together_take_turns(monkeypatch):
    source, x = Deep(3, "siamese"), torch.randn(400, 4) @ torch.randn(4, WIDTH)
    model = copy.deepcopy(source)
    runs = count_runs(model)
    monkeypatch.setattr(calibrator, "_LEAST_STAGE_BYTES", 0)
    torchq.quantize_model(model, INT4, calibration=[x])
    blind = torchq.quantize_model(copy.deepcopy(source), INT4)
    assert len(runs) == 2 + 3
    assert relative_error(model(x), source(x)) < 0.5 * relative_error(blind(x), source(x))


@pytest.mark.parametrize("model_class", [UNet, InABuffer, lambda: Block("views as complex")])
def test_batches_past_the_limit_wait_in_files_and_give_the_same_result(model_class, monkeypatch):
    source, batches, written, held = model_class(), unlike_batches(), [], []
    on_disk, advance = activations.on_disk, replay.Replay.advance

    def measuring(self, *args, **options):
        held.append(20_000 - self._activations.limit.free_bytes)
        return advance(self, *args, **options)

    monkeypatch.setattr(calibrator, "_MOST_BYTES", 20_000)
    monkeypatch.setattr(calibrator, "measure_sensitivities", lambda *a, **k: "no gradient")
    monkeypatch.setattr(activations, "on_disk", lambda x: (written.append(1), on_disk(x))[1])
    monkeypatch.setattr(replay.Replay, "advance", measuring)
    model = torchq.quantize_model(copy.deepcopy(source), INT4, calibration=batches)
    assert written and 0 < max(held) <= 20_000
    monkeypatch.setattr(calibrator, "_MOST_BYTES", 1 << 30)
    assert_same_state(model, torchq.quantize_model(source, INT4, calibration=batches))


def test_without_room_for_files_the_batches_stay_in_memory(monkeypatch, tmp_path):
    batches = unlike_batches()
    expected = torchq.quantize_model(UNet(), STATIC, calibration=batches)
    monkeypatch.setattr(calibrator, "_MOST_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="set TMPDIR"):
        assert_same_state(torchq.quantize_model(UNet(), STATIC, calibration=batches), expected)


def test_a_write_to_a_parameter_is_not_repeated():
    class Rescaling(UNet):
        is_rescaled = False

        def forward(self, x):
            x = self.down[0](x)
            if not self.is_rescaled:
                self.up[0].bias.data.div_(2)
                self.is_rescaled = True
            return self.up[0](x)

    model = Rescaling()
    expected = model.up[0].bias / 2
    torchq.quantize_model(model, calibration=unlike_batches(), skip=["up", "down.1"])
    assert torch.equal(model.up[0].bias, expected)


def test_a_model_that_fails_with_gradients_is_not_left_half_way_through_a_call():
    class Converting(InAList):
        def forward(self, x):
            self.saved.append(self.down[0](x))
            x = self.down[1](torch.from_numpy(self.saved[-1].numpy()))
            return self.up[0](x + self.saved.popleft())

    model = torchq.quantize_model(Converting(), INT4, calibration=unlike_batches(), skip="up.1")
    assert not model.saved and isinstance(model.up[0], torchq.nn.Linear)
