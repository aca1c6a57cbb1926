"""Scenarios for two processes, which compare themselves with one that has all the data."""

import copy
import datetime
import itertools
import json
import math
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import assert_same_bits, ops
from tiny_models import LanguageModel, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import torchq
from torchq import Activations, Recipe
from torchq.distributed import QuantizedGradients, make_shardable, quantized_gradients_hook

STATIC_INT4 = Recipe(Recipe.of("int4").weights, Activations(static="minmax"))


def mesh():
    return init_device_mesh("cpu", (2,))


def mine(batch):
    return batch.chunk(2)[dist.get_rank()]


def assert_ranks_agree(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach().contiguous())
    assert_same_bits(*both)


def train(model, batches, rate=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for x in batches:
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(x), (x + 1) % 50))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def sharded(model, **options):
    for layer in model.blocks[::2]:
        fully_shard(layer, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh(), **options)


def compare_training(wrap, full_state):
    for scales in ("average", "learned"):
        source, batches = LanguageModel(), torch.randint(50, (4, 6))
        options = {"weight_scales": scales, "input_scales": scales, "momentum": 0.3}
        alone = torchq.prepare_qat(copy.deepcopy(source), STATIC_INT4, synchronize=False, **options)
        model = torchq.prepare_qat(source, STATIC_INT4, **options)
        train(alone, batches, 0.01)
        train(wrap(model), map(mine, batches), 0.01)
        for buffer in model.buffers():
            assert_ranks_agree(buffer.double())
        torch.testing.assert_close(full_state(model), alone.state_dict(), rtol=1e-3, atol=1e-4)
    return model


def check_ddp_trains_as_one_process_does():
    torchq.convert(compare_training(DistributedDataParallel, nn.Module.state_dict))


def check_ranges_can_be_frozen_in_the_middle_of_a_run():
    for wrap in (DistributedDataParallel, sharded):
        model, x = wrap(torchq.prepare_qat(LanguageModel(), "int4")), mine(torch.arange(50))
        train(model, [x] * 2)
        before = train(model, [x], 0)
        torchq.freeze_ranges(model)
        losses = train(model, [x] * 3)
        assert losses[0] == before[0] > losses[2]


def check_fsdp_trains_as_one_process_does():
    options = StateDictOptions(full_state_dict=True)
    model = compare_training(sharded, lambda each: get_model_state_dict(each, options=options))
    with pytest.raises(ValueError, match="sharded"):
        torchq.convert(model)


def check_fsdp_trains_in_mixed_precision():
    model = torchq.prepare_qat(LanguageModel(), STATIC_INT4, input_scales="learned")
    sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    losses = train(model, [mine(torch.arange(50))] * 10)
    assert losses[-1] < 0.9 * losses[0]


def check_one_ranks_bad_or_empty_batch_keeps_the_ranges_equal():
    plain = torchq.nn.FakeQuantize(scales="average", momentum=0.5)
    compiled = torch.compile(copy.deepcopy(plain), fullgraph=True, backend="aot_eager")
    for module in (plain, compiled):
        for both in [([1.0], [math.nan]), ([2.0], [4.0]), ([math.inf], [9.0]), ([], [8.0])]:
            module(torch.tensor(both[dist.get_rank()]))
        assert module.range.high.item() == 6


def check_a_range_covers_each_ranks_calls_in_a_step():
    layer = torchq.prepare_qat(nn.Linear(8, 8), "int8-static", momentum=0.5)
    model = DistributedDataParallel(layer)
    for _ in range(3):
        for size in [(1.0, 2.0), (9.0, 1.0), (1.0, 3.0)]:
            model(torch.full([8], size[dist.get_rank()])).sum().backward()
        layer.weight.data += 0.01
    assert layer.input_quantizer.range.high.item() == pytest.approx(9)


def check_ranks_that_call_different_layers_are_told():
    heads = torchq.prepare_qat(nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), "int8-static")
    with pytest.raises(RuntimeError, match="called different layers"):
        heads[dist.get_rank()](torch.ones(8))


def check_a_sharded_parent_reads_a_rounded_weight():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 64)

        def forward(self, x):
            return self.table(x) @ self.table.weight.T / 64

    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh())):
        alone = torchq.prepare_qat(Tied(), overrides={"table": Recipe.of("int2").weights})
        model, x = wrap(copy.deepcopy(alone)), torch.arange(50)
        torch.testing.assert_close(train(model, [x] * 2), train(alone, [x] * 2))
        assert relative_error(model(x), torchq.convert(alone)(x)) < 1e-4


def check_ranges_agree_within_a_given_group_alone():
    group = dist.new_subgroups(1)[0]
    module = copy.deepcopy(torchq.nn.FakeQuantize(scales="average", synchronize=group))
    module(torch.tensor([1.0 + dist.get_rank()]))
    assert module.range.high.item() == 1 + dist.get_rank()


@contextmanager
def gathered_bytes():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "allgather" in str(op):
                sizes.append(args[0].nbytes)
            return op(*args, **(kwargs or {}))

    sizes = []
    with Counting():
        yield sizes


def check_fsdp_gathers_a_frozen_models_codes():
    for recipe in ("int4", "int8", "nvfp4", Recipe(torchq.Weights("uint8"))):
        alone, x = torchq.quantize_model(LanguageModel(), recipe), mine(torch.arange(50))
        size = torchq.report(alone).bytes_after
        model = sharded(make_shardable(copy.deepcopy(alone)))
        held = sum(p.to_local().nbytes for p in model.parameters())
        assert held + sum(b.nbytes for b in model.buffers()) < 0.51 * size
        with gathered_bytes() as sizes, torch.no_grad():
            assert_same_bits(model(x), alone(x))
        assert 0.99 * size < sum(sizes) <= size
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        torch.testing.assert_close(state, make_shardable(copy.deepcopy(alone)).state_dict())
        train(alone, [torch.arange(50)] * 2)
        train(model, [x] * 2)
        torch.testing.assert_close(model.blocks[0].bias.full_tensor(), alone.blocks[0].bias)


def check_mixed_precision_leaves_a_frozen_models_scales():
    alone, x = torchq.quantize_model(LanguageModel().bfloat16(), "int4"), torch.arange(50)
    model = make_shardable(copy.deepcopy(alone))
    with pytest.raises(ValueError, match="save the model before"):
        torchq.save(model, Path(sys.argv[2], "refused"))
    sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_same_bits(model(x), alone(x))


BLOCKS = [{}, {"axis": 0}, {"axis": -1}, {"block_size": 4}, {"block_size": [3, 5]}]


def each_placement(shapes=((6, 16), (5, 12), (1, 3))):
    for shape, placement in itertools.product(shapes, [Shard(0), Shard(1), Replicate()]):
        yield (x := torch.randn(shape)), distribute_tensor(x, mesh(), [placement])


def whole(results):
    return [result.full_tensor() for result in results]


def replicated(tensor):
    return distribute_tensor(tensor.detach(), mesh(), [Replicate()])


def check_dtensors_give_the_same_bits():
    for (x, spread), blocks in itertools.product(each_placement(), BLOCKS):
        for qtype in ("int4", "uint8"):
            options = {"qtype": qtype, **blocks}
            results = []
            for each in (spread, x):
                codes, scale, zero = ops.quantize_dynamic(each, **options, symmetric=False)
                again = ops.quantize(each, *ops.choose_qparams(each, **options), **options)
                values = ops.dequantize(codes, scale, zero, **options)
                other = ops.requantize(codes, scale, zero, 2 * scale, None, "int8", **blocks)
                results.append([codes, scale, zero, again, values, other])
            torch.testing.assert_close(whole(results[0]), results[1], rtol=0, atol=0)


def check_dtensors_take_numbers_ranges_and_block_formats():
    def calls(x, low, high):
        codes, *ends = ops.quantize_range(x, low, high)
        yield from (codes, ops.dequantize_range(codes, *ends), ops.fake_quantize(x, 0.25, 3))
        for qtype in ("mxfp4", "nvfp4"):
            yield torchq.fake_quantize(x, qtype=qtype)
            yield ops.dequantize_blocks(*ops.quantize_blocks(x, qtype), qtype)
        torch.manual_seed(1)
        yield torchq.fake_quantize(x, 0.25, stochastic=True)

    ends = torch.tensor([-1.0]), torch.tensor([2.0])
    for x, spread in each_placement([(4, 64), (3, 40)]):
        actual = whole(calls(spread, *map(replicated, ends)))
        torch.testing.assert_close(actual, list(calls(x, *ends)), rtol=0, atol=0)
    with pytest.raises(TypeError, match="DTensor"):
        torchq.quantize(spread)


def check_dtensors_have_the_same_gradients():
    for (x, spread), blocks in itertools.product(each_placement(), BLOCKS):
        scale = ops.choose_qparams(x, "int4", **blocks)[0] * 0.7
        for offset, wanted in ((torch.randn_like(scale), 3), (torch.tensor(0.1), 3), (scale, 1)):
            results = []
            for inputs in ([spread, replicated(scale), replicated(offset)], [x, scale, offset]):
                inputs = [t.detach().requires_grad_(i < wanted) for i, t in enumerate(inputs)]
                y = ops.fake_quantize_offset(*inputs, "int4", **blocks)
                results.append(torch.autograd.grad(y.square().sum(), inputs[:wanted]))
            torch.testing.assert_close(whole(results[0]), list(results[1]), rtol=1e-4, atol=1e-4)


def check_shards_of_whole_blocks_need_no_communication():
    x, scale = torch.randn(6, 64), replicated(torch.tensor(0.1)).requires_grad_()
    for dim, options in [(0, {"axis": 0}), (1, {"block_size": 16}), (1, {"qtype": "mxfp8"})]:
        spread = distribute_tensor(x, mesh(), [Shard(dim)]).requires_grad_()
        with CommDebugMode() as communication:
            y = torchq.fake_quantize(spread, **options)
            z = ops.fake_quantize(y, scale)
            grads = torch.autograd.grad(z, [spread, scale], z.detach())
        assert communication.get_total_counts() == 0
        assert [t.placements[0] for t in (z, *grads)] == [Shard(dim), Shard(dim), Partial()]


def hooked(model, state, **options):
    model = DistributedDataParallel(model, bucket_cap_mb=0.002, **options)
    model.register_comm_hook(state, quantized_gradients_hook)
    return model


def check_the_hook_follows_plain_training_and_sends_a_quarter():
    alone, batches, state = LanguageModel(), torch.randint(50, (20, 16)), QuantizedGradients()
    model, start = hooked(copy.deepcopy(alone), state), copy.deepcopy(alone)
    train(alone, batches)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as first,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as second,
    ):
        train(model, map(mine, batches))
    ours, theirs, before = (
        nn.utils.parameters_to_vector(each.parameters()) for each in (model, alone, start)
    )
    assert_ranks_agree(ours)
    assert 0 < relative_error(ours - before, theirs - before) < 0.01
    sent = sum(call.args[1].nbytes // 2 for call in first.call_args_list)
    sent += sum(call.args[1].nbytes for call in second.call_args_list)
    # Between two ranks, a plain all-reduce sends each gradient's bytes once.
    assert first.call_count > 2 * len(batches)
    assert sent == state.bytes_sent <= 0.3 * len(batches) * ours.nbytes


def mean_gradient(model, x, steps):
    total = 0
    for _ in range(steps):
        model.zero_grad()
        model(x).backward()
        total += model.module.weight.grad[0].float()
    return total / steps


def check_error_feedback_sends_what_rounding_would_always_lose():
    x = torch.randn(2, 300) * 0.02
    x[:, ::32] = 1
    model = hooked(nn.Linear(300, 1), QuantizedGradients("int4", 32))
    first, averaged = (mean_gradient(model, mine(x), n) - x.mean(0) for n in (1, 50))
    assert first.abs().max() > 0.03 and averaged.abs().max() < 0.004


def check_an_overflow_reaches_every_rank_and_does_not_linger():
    x = torch.randn(2, 300, dtype=torch.float16)
    model, bad = hooked(nn.Linear(300, 1).half(), QuantizedGradients()), 1000 * x
    bad[1, 7] = math.inf
    mean_gradient(model, mine(x), 2)
    assert not mean_gradient(model, mine(bad), 1).isfinite().all()
    assert relative_error(mean_gradient(model, mine(x), 1), x.float().mean(0)) < 0.03


def check_the_hook_finishes_when_ddp_skips_the_last_bucket():
    alone, x = LanguageModel(), torch.arange(50)
    alone.unused = nn.Parameter(torch.zeros(5000))
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = hooked(copy.deepcopy(alone), QuantizedGradients(), **options)
    train(model, [mine(x)] * 2)
    train(alone, [x] * 2)
    assert relative_error(model.module.head.weight.grad, alone.head.weight.grad) < 0.03


def main(rank, folder):
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=int(rank))
    failures = {}
    for name, check in [item for item in globals().items() if item[0].startswith("check_")]:
        torch.manual_seed(0)
        try:
            failures[name.removeprefix("check_")] = check()
        except BaseException:
            failures[name.removeprefix("check_")] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
