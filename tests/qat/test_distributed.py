"""Two gloo ranks on loopback, against one process on the joined batch."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bitwright as bw
from tests.models import Net, TinyResNet, assert_same_state, calibrated, conv, images, ranges, relative_error, unit
from tests.two_ranks import on_two_ranks

TARGETS = {"nnie": bw.NNIE(), "int8": bw.Int8()}
WRAPPERS = ["ddp", "fsdp", "fsdp by block"]
WHOLE = StateDictOptions(full_state_dict=True)


def task(target, device="cpu"):
    """A frozen-BatchNorm model, and steps whose two halves differ in range."""
    torch.manual_seed(0)
    model, steps = (
        TinyResNet(),
        [images(8) * torch.linspace(0.5, 1 + step / 2, 8)[:, None, None, None] for step in range(3)],
    )
    return calibrated(model, steps[0], target=TARGETS[target]).train(), [x.to(device) for x in steps]


def wrapped(model, wrapper, device="cpu"):
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model.to(device))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for part in [*model.blocks, model] if wrapper == "fsdp by block" else [model]:
        fully_shard(part, mesh=mesh)  # which also moves it
    return model


@contextlib.contextmanager
def accumulating(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def train(model, steps, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in steps:
        optimizer.zero_grad()
        for index, part in enumerate(x.chunk(parts), 1):
            with accumulating(model) if index < parts else contextlib.nullcontext():
                (model(part).square().mean() / parts).backward()
        optimizer.step()
    return model


def shuffling(m, x):
    """FSDP2's hooks split and view too, in the middle of this module's own calls."""
    a, b = m.blocks[0](x).chunk(2, 1)
    return m.last(torch.cat([m.blocks[1](a), b], 1).chunk(2, 1)[1])


def refusal(call):
    with pytest.raises(bw.BitwrightError) as error:
        call()
    return str(error.value)


def one_rank(rank, folder):
    """Runs every case, since a job is slow to start."""
    found = {}
    for wrapper in WRAPPERS:
        for target in TARGETS:
            for parts in (1, 2):
                model, steps = task(target)
                model = wrapped(model, wrapper)
                with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
                    train(model, [x.chunk(2)[rank] for x in steps], parts)
                state = get_model_state_dict(model, options=WHOLE)
                found[wrapper, target, parts] = copy.deepcopy(state), collective.call_count
            set_model_state_dict(getattr(model, "module", model), task(target)[0].state_dict(), options=WHOLE)
            found[wrapper, target, "loaded"] = ranges(model)

            model, x = wrapped(bw.prepare(TinyResNet(), steps[0], TARGETS[target]), wrapper), torch.ones(2, 3, 16, 16)
            seen = [ranges(train(model, [x * (1, 10)[rank]]))]
            model((15 * x)[: 2 * rank]).sum().backward()
            seen.append(ranges(model))
            bw.calibrate(model, [x * (1, 7)[rank]])
            found[wrapper, target, "uneven"] = [*seen, ranges(model)]

    parts = {"blocks": nn.ModuleList([unit(3), unit(4, 4)]), "last": conv(4)}
    model = calibrated(Net(shuffling, **parts), steps[0])
    expected = model.eval()(steps[0])
    found["split"] = relative_error(wrapped(model, "fsdp by block")(steps[0]), expected)
    found["export"] = refusal(lambda: bw.export_nnie(model, steps[0], folder))
    model = task("nnie")[0]
    fully_shard(model.stem[1], mesh=init_device_mesh("cpu", (2,)))
    found["norm"] = refusal(lambda: wrapped(model, "fsdp")(steps[0]))

    model, steps = task("nnie")
    if rank == 0:  # outside a wrapper, a rank may work alone
        bw.calibrate(train(model, steps), steps)
    model = task("nnie")[0]
    train(wrapped(torch.compile(model, backend="aot_eager", fullgraph=True), "ddp"), [x.chunk(2)[rank] for x in steps])
    found["compiled"] = ranges(model).clone()
    bw.calibrate(torch.compile(wrapped(model, "ddp")), [torch.full((2, 3, 16, 16), (1.0, 7.0)[rank])])
    found["calibrated, compiled"] = float(ranges(model)[0, 1])
    model = wrapped(task("nnie")[0], "fsdp")
    with pytest.warns(bw.BitwrightWarning, match="runs eagerly"):
        train(torch.compile(model, backend="eager"), [x.chunk(2)[rank] for x in steps])
    found["compiled and sharded"] = ranges(model)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(one_rank, tmp_path_factory.mktemp("ranks"))


def assert_tracks(state, alone, start):
    """Rounding errors differ with the batch, so a value can take another level."""
    got = copy.deepcopy(alone)
    got.load_state_dict(state)
    assert relative_error(ranges(got), ranges(alone)) < 0.005 < 0.05 < relative_error(ranges(start), ranges(alone))
    moved = [
        torch.cat([(a - b).flatten() for a, b in zip(each.parameters(), start.parameters(), strict=True)])
        for each in (got, alone)
    ]
    assert relative_error(*moved) < 0.05


def test_two_ranks(ranks):
    for target in TARGETS:
        start, steps = task(target)
        alone = train(copy.deepcopy(start), steps)
        for wrapper in WRAPPERS:
            for parts in (1, 2):
                (first, collectives), (second, _) = (each[wrapper, target, parts] for each in ranks)
                assert_same_state(first, second)
                assert_tracks(first, alone, start)
                assert collectives == len(steps)
            assert torch.equal(ranks[1][wrapper, target, "loaded"], ranges(start))

            # The ranks see 1 and 10; then nothing and 15; and calibrate on 1 and 7.
            first, second = (torch.stack(each[wrapper, target, "uneven"]) for each in ranks)
            assert (torch.equal(first, second), first[:, 0, 1].tolist()) == (True, [10, 15, 7])
        if target == "nnie":
            for case in ("compiled", "compiled and sharded"):
                assert torch.equal(ranks[0][case], ranks[1][case])
                assert relative_error(ranks[0][case], ranges(alone)) < 0.005
    assert [each["calibrated, compiled"] for each in ranks] == [7, 7]
    assert ranks[0]["split"] < 1e-6
    assert ("before fully_shard" in ranks[0]["export"], "holds both" in ranks[0]["norm"]) == (True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_nccl(tmp_path, wrapper, target):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        start, steps = task(target, "cuda")
        model = wrapped(copy.deepcopy(start), wrapper, "cuda")
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
            train(model, steps, parts=2)
        assert [call.args[0].is_cuda for call in collective.call_args_list] == [True] * len(steps)
        assert_tracks(get_model_state_dict(model, options=WHOLE), train(copy.deepcopy(start.cuda()), steps), start)
    finally:
        dist.destroy_process_group()
