"""Replayed steps give the outputs, gradients and ranges of eager ones, bit for bit."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.cuda_graphs import replayer
from bitwright.errors import PlanError
from bitwright.runtime.prepared import runtime_of
from tests.cuda_graphs.pairs import Loop, compare, replays, small
from tests.int8.test_transformers import encoder
from tests.models import Net, TinyResNet, calibrated, conv, images, loss_of, unit


@pytest.mark.parametrize("options", [{}, {"batchnorm": "live"}, {"fuse": False}], ids=["fused", "live", "unfused"])
def test_plain_steps(device, target, options):
    assert replays(compare(lambda loop: loop.steps(5), device, TinyResNet, **options)) == 3


def test_learned_ranges(device):
    assert replays(compare(lambda loop: loop.steps(5), device, target=bw.Int8(), ranges="learned")) == 3


def test_without_calibration(device):
    def scenario(loop):
        observers = runtime_of(loop.model).observers
        observers.reset(torch.zeros_like(observers.min_max))
        loop.steps(6)

    assert replays(compare(scenario, device)) == 3


def test_gradient_accumulation(device, target):
    def scenario(loop):
        for _ in range(3):
            for _ in range(3):
                loss_of(loop.forward()).backward()
            loop.update()

    assert replays(compare(scenario, device)) == 7


def test_gradients_that_are_zeroed_in_place(device):
    def scenario(loop):
        for _ in range(5):
            loss_of(loop.forward()).backward()
            loop.seen.append([each.grad.clone() for each in loop.model.parameters()])
            loop.optimizer.zero_grad(set_to_none=False)

    assert replays(compare(scenario, device)) == 3


@pytest.mark.parametrize("together", [True, False])
def test_two_forwards_before_a_backward(device, target, together):
    def scenario(loop):
        for _ in range(4):
            a, b = loss_of(loop.forward()), loss_of(loop.forward())
            for each in [a + 2 * b] if together else [a, b]:
                each.backward()
            loop.update()

    assert replays(compare(scenario, device)) == 6


def test_more_forwards_than_pools(device):
    def scenario(loop):
        loop.steps(2)
        for _ in range(2):
            for each in [loop.forward() for _ in range(replayer.MAX_PENDING + 1)]:
                loss_of(each).backward()
            loop.update()

    assert replays(compare(scenario, device, warns="waiting for their backward")) == 2 * replayer.MAX_PENDING


def test_an_evaluation_between_forward_and_backward(device):
    def scenario(loop):
        for _ in range(5):
            loss = loss_of(loop.forward())
            with torch.no_grad():
                loop.forward()
            loss.backward()
            loop.update()

    assert replays(compare(scenario, device)) == 6


def test_an_output_that_is_changed_in_place_or_never_differentiated(device):
    def scenario(loop):
        for step in range(7):
            y = loop.model(loop.images()).mul_(2)
            if step != 3:
                y.mean().backward()
            loop.update()

    assert replays(compare(scenario, device)) == 5


def test_a_smaller_last_batch_and_several_scales(device, target):
    def scenario(loop):
        for _ in range(4):
            for shape in [(4, 8), (4, 12), (4, 6), (3, 8)]:
                loop.steps(1, *shape)

    assert replays(compare(scenario, device)) == 8


def test_graphs_are_bounded_and_share_one_pool(device, monkeypatch):
    monkeypatch.setattr(replayer, "MAX_RECORDED", 2)
    monkeypatch.setattr(replayer, "_IDLE_CALLS", 7)
    model = compare(lambda loop: [loop.steps(4, 2, size) for size in (12, 10, 8, 6)], device, warns="more than 2")
    recordings = [each for case in runtime_of(model).replayer._cases.values() for each in case.recordings.values()]
    assert [each.inputs[0].shape[-1] for each in recordings] == [8, 6]
    assert recordings[0].pool is recordings[1].pool


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_switches_between_train_and_eval(device, without_gradients):
    def scenario(loop):
        for _ in range(2):
            loop.model.eval()
            with without_gradients():
                for _ in range(5):
                    loop.seen.append(loop.model(loop.images()).detach())
            loop.model.train()
            loop.steps(3)

    assert replays(compare(scenario, device, lambda: small(0.3))) >= 7


def load_other_weights(model, **options):
    state = {key: x * 0.9 if key.endswith(("weight", "in0")) else x.clone() for key, x in model.state_dict().items()}
    model.load_state_dict(state, **options)


CHANGES = {
    "freeze": bw.freeze,
    "calibrate": lambda model: bw.calibrate(model, [2 * images(4, 8, model.c.weight.device)]),
    "load": load_other_weights,
    "load by assignment": lambda model: load_other_weights(model, assign=True),
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "there and back": lambda model: model.double().to(model.c.weight.device).float(),
    "to the CPU and back": lambda model: (device := model.c.weight.device, model.cpu().to(device)),
    "new data": lambda model: setattr(model.c.weight, "data", model.c.weight.data * 2),
    "requires_grad": lambda model: model.a.requires_grad_(False),
    "a dropout's rate": lambda model: setattr(model.drop, "p", 0.5),
    "a part in eval mode": lambda model: model.drop.eval(),
    "an equal module": lambda model: setattr(model, "c", conv(8, 4, 1).to(model.c.weight.device)),
    "prepare again": lambda model: bw.prepare(
        model, images(4, 8, model.c.weight.device), cuda_graphs=runtime_of(model).settings.cuda_graphs
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model(device, change):
    def scenario(loop):
        loop.steps(3)
        change(loop.model)
        loop.optimizer = Loop(copy.deepcopy(loop.model), device).optimizer
        loop.optimizer.param_groups[0]["params"] = list(loop.model.parameters())
        loop.steps(3)
        before = replays(loop.model)
        loop.steps(1)
        assert replays(loop.model) == before + runtime_of(loop.model).settings.cuda_graphs

    compare(scenario, device, lambda: small(0.2), batchnorm="live" if change is bw.freeze else "frozen")


def test_float_mode(device):
    def scenario(loop):
        for _ in range(4):
            loop.steps(1)
            with bw.float_mode(loop.model):
                loop.steps(1)

    assert replays(compare(scenario, device)) == 4


def test_a_weight_average_and_a_pickle(device):
    def scenario(loop):
        loop.steps(3)
        average = copy.deepcopy(loop.model).eval()
        for _ in range(4):
            loop.steps(1)
            with torch.no_grad():
                for own, new in zip(average.state_dict().values(), loop.model.state_dict().values(), strict=True):
                    own.lerp_(new, 0.5) if own.is_floating_point() else own.copy_(new)
                loop.seen.append(average(loop.images()))
        assert replays(average) == (2 if replays(loop.model) else 0)
        torch.save(loop.model, file := io.BytesIO())
        loop.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        loop.steps(4)

    assert replays(compare(scenario, device, TinyResNet)) >= 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(device, target, dtype):
    def scenario(loop):
        scaler = torch.amp.GradScaler(device, 2.0**10, growth_factor=64, growth_interval=2)
        for _ in range(7):
            with torch.autocast(device, dtype):
                loss = loss_of(loop.forward())
            scaler.scale(loss).backward()
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
            loop.seen += [[each.detach().clone() for each in loop.model.parameters()], scaler.get_scale()]
        loop.steps(1)

    assert replays(compare(scenario, device, overrides={"c": None})) == 5


def test_dropout_draws_what_eager_steps_draw(device, target):
    assert replays(compare(lambda loop: loop.steps(6), device, lambda: small(0.5))) == 4


def test_ddp(device, tmp_path):
    def scenario(loop):
        inner, loop.model = loop.model, nn.parallel.DistributedDataParallel(loop.model)
        for _ in range(4):
            with loop.model.no_sync():
                loss_of(loop.forward()).backward()
            loop.steps(1)
        loop.model = inner

    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{tmp_path}/job", rank=0, world_size=1)
    try:
        assert replays(compare(scenario, device)) >= 5
    finally:
        dist.destroy_process_group()


def test_gradients_of_the_input_and_hooks_on_parameters(device):
    def scenario(loop):
        loop.model.c.weight.register_hook(lambda gradient: 2 * gradient)
        for _ in range(4):
            loss_of(loop.model(x := loop.images().requires_grad_())).backward()
            loop.seen.append(x.grad)
            loop.update()

    assert replays(compare(scenario, device)) == 2


def two_heads():
    def forward(m, x, scale=1.0):
        y = m.a(x)
        main = m.b(y) * scale
        return {"main": main, "same": main, "side": [m.c(y).relu().sqrt(), None], "best": main.argmax(1)}

    model = Net(forward, a=unit(3), b=conv(), c=conv())
    model.unused = nn.Parameter(torch.ones(1))
    return model


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(device):
    def scenario(loop):
        for step in range(9):
            y = loop.forward()
            assert y["main"] is y["same"]
            (loss_of(y["main"]) + (loss_of(y["side"][0].square().nan_to_num()) if step > 4 else 0)).backward()
            assert (loop.model.c.weight.grad is None) == (step <= 4)
            loop.update()

    assert replays(compare(scenario, device, two_heads)) == 7


def test_arguments_that_are_no_tensors(device):
    def scenario(loop):
        for scale in [1.0, -1, -2] * 3:
            loss_of(loop.model(loop.images(), scale)["main"]).backward()
            loop.update()

    assert replays(compare(scenario, device, two_heads)) == 3


@pytest.mark.parametrize("batchnorm", ["frozen", "live"])
def test_a_second_backward(device, batchnorm):
    def scenario(loop):
        loop.model.c.weight.register_hook(lambda gradient: 2 * gradient)
        loop.steps(3)
        y = loop.forward()
        loss_of(y).backward(retain_graph=True)
        loop.model.eval()
        y.square().sum().backward()
        loop.model.train()
        loop.update()
        loop.steps(2)

    assert replays(compare(scenario, device, lambda: small(0.5), "more than once", batchnorm=batchnorm)) == 2


def test_a_second_derivative(device):
    def scenario(loop):
        for step in range(5):
            loss = loss_of(loop.model(x := loop.images().requires_grad_()))
            if step >= 3:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            loop.update()

    assert replays(compare(scenario, device, warns="differentiated again", fuse=False)) == 2


def test_a_pool_gives_way_to_an_eager_call_that_would_not_fit(device, monkeypatch):
    monkeypatch.setattr(replayer.Pool, "crowds_out_eager", lambda pool: True)
    model = compare(lambda loop: [loop.steps(4), loop.steps(1, 3)], device)
    assert not any(case.recordings for case in runtime_of(model).replayer._cases.values())
    Loop(model, device).steps(1)
    assert replays(model) == 3


@pytest.mark.gpu
def test_attention():
    def forward(m, x):
        rows = m.a(x).flatten(2)[:, None].repeat(1, 2, 1, 1)
        return F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.1 * m.training)

    def scenario(loop):
        for _ in range(4):
            loss_of(loop.forward()).backward()

    assert replays(compare(scenario, "cuda", lambda: Net(forward, a=unit(3)), target=bw.Int8())) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("is_allowed", [True, False])
def test_finetune_replays_its_teacher_and_its_steps_to_the_same_result(is_allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    counts, replay, x = [], replayer.Pool.replay, images(72, 8, "cuda")
    monkeypatch.setattr(replayer.Pool, "replay", lambda pool, graph: counts.append(1) or replay(pool, graph))
    tuned, expected = (calibrated(model, x) for model in [small().cuda()] * 2)
    if not is_allowed:
        tuned.a.register_forward_hook(lambda *args: None)
        expected.a.register_forward_hook(lambda *args: None)
    error = bw.finetune(tuned, x, steps=12, progress=False).error
    assert len(counts) >= 30 if is_allowed else not counts
    assert runtime_of(tuned).replayer is None
    monkeypatch.setattr(replayer.Pool, "device_type", "none")
    assert error == bw.finetune(expected, x, steps=12, progress=False).error


def test_changes_before_backward_are_errors(device):
    loop = Loop(calibrated(small().to(device), images(4, 8, device), cuda_graphs=True), device)
    loop.steps(3)
    loss = loss_of(loop.forward())
    with torch.no_grad():
        loop.model.c.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = loss_of(loop.model(x := loop.images()))
    loss.backward(retain_graph=True)
    x.zero_()
    with pytest.raises(PlanError, match="an input or one of the model's tensors has changed"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=8, mode="bilinear"),
        lambda x: F.interpolate(x, size=(11, 13), mode="bilinear", align_corners=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
        lambda x: F.channel_shuffle(x, 2),
    ],
)
def test_rewrites_whose_weights_come_from_the_host(resize):
    def scenario(loop):
        loop.optimizer.param_groups[0]["lr"] = 0  # some of these gradients add up in any order
        for _ in range(5):
            loss_of(loop.forward()).backward()

    assert replays(compare(scenario, "cuda", lambda: Net(lambda m, x: m.b(resize(m.a(x))), a=unit(3), b=conv()))) == 3


@pytest.mark.gpu
def test_memory_stays_bounded_and_is_given_back():
    def reserved(sizes):
        loop = Loop(calibrated(TinyResNet().cuda(), images(4, 8, "cuda"), cuda_graphs=True), "cuda")
        for size in sizes:
            loop.steps(3, 64, size)
            loop.seen.clear()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        loop.model.cpu()
        torch.cuda.empty_cache()
        return held - torch.cuda.memory_reserved()

    largest = reserved([256])
    assert largest > 64 * 8 * 256 * 256 * 4
    assert reserved([*range(128, 257, 16), *range(248, 128, -16)]) < 1.3 * largest


def test_a_transformer_in_int8(device):
    assert replays(compare(lambda loop: loop.steps(5), device, encoder, target=bw.Int8())) == 3
