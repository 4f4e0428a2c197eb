"""Each task's figures against other people's code, and the verdict on them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import average_precision_score, jaccard_score

from bitwright.io.boxes import Objects
from bitwright.tasks.average_precision import coco_map, expected_ap
from bitwright.tasks.boxes import Detections
from bitwright.tasks.classification import Classification
from bitwright.tasks.figures import Evaluation, Metric
from bitwright.tasks.segmentation import Segmentation
from bitwright.tasks.similarity import ImageOutput, output_error
from bitwright.tasks.verdict import Effort, cautious_loss, judge

FOUND = Evaluation("detection", "", "float", 64, [Metric("mAP50", None, 0.9)], 0.0, "mAP50", 0.03, 0.1)
EFFORT = Effort(1000, 400, can_widen=True)


def apart(count):
    return torch.tensor([0.0, 0, 8, 8]) + 10 * torch.arange(count)[:, None]


def test_a_box_in_a_crowd_is_no_mistake():
    found = Detections(
        torch.tensor([[52.0, 52, 58, 58], [0, 0, 8, 8]]), torch.tensor([0.9, 0.8]), torch.zeros(2).long()
    )
    truth = Objects(torch.tensor([[0.0, 0, 8, 8], [50, 50, 90, 90]]), found.classes, torch.tensor([False, True]))
    assert coco_map([(found, truth)])["mAP50"] == pytest.approx(1)
    assert coco_map([(found.at(torch.tensor([], dtype=int)), truth)]) == {"mAP50": 0, "mAP50-95": 0}


def test_expected_ap_is_the_mean_over_worlds_that_follow_the_scores():
    exact = Detections(apart(300), torch.rand(300), torch.zeros(300).long())
    noisy = exact._replace(scores=exact.scores + 0.3 * torch.randn(300))
    drawn = [average_precision_score(exact.scores.bernoulli(), noisy.scores) for _ in range(100)]
    assert expected_ap([noisy.at(noisy.scores.argsort(descending=True))], [exact], [exact.scores]) == pytest.approx(
        sum(drawn) / 100, abs=0.01
    )


def test_a_classifiers_estimate_is_what_labels_from_its_probabilities_show():
    exact = 2 * torch.randn(20000, 5)
    got, labels = exact + torch.randn_like(exact), exact.softmax(1).multinomial(1)[:, 0]
    lost = (exact.argmax(1) == labels).float().mean() - (got.argmax(1) == labels).float().mean()
    for form in (lambda y: y, lambda y: y.softmax(1)):
        assert Classification(form(exact)).against_float(form(exact), form(got))[1] == pytest.approx(
            float(lost), abs=0.01
        )


def test_miou_and_its_estimate():
    exact = 2 * torch.randn(4, 3, 64, 64)
    got, task = exact + torch.randn_like(exact), Segmentation(exact, (64, 64))
    labels = torch.distributions.Categorical(logits=exact.permute(0, 2, 3, 1)).sample()

    def theirs(truth, y):
        return jaccard_score(truth.flatten(), y.argmax(1).flatten(), average="macro")

    matches = [task.match(y, SimpleNamespace(load=each.clone)) for y, each in zip(got, labels, strict=True)]
    assert task.against_labels(matches)["mIoU"] == pytest.approx(theirs(labels, got))
    (metric,), loss = task.against_float(exact, got)
    assert metric.quantized == pytest.approx(theirs(exact.argmax(1), got))
    assert loss == pytest.approx(theirs(labels, exact) - theirs(labels, got), abs=0.01)


def test_masks_of_one_class_are_no_truth():
    task = Segmentation(empty := torch.zeros(2, 1, 8, 8), (8, 8))
    assert [bool(task.unfit_as_truth(task.read([y], 2))) for y in (empty, torch.rand_like(empty))] == [True, False]


def test_psnr():
    exact = torch.rand(2, 3, 8, 8).round()
    (metric,), loss = ImageOutput(False).against_float(exact, exact + 10**-1.5)
    assert (metric.quantized, loss) == pytest.approx((30, 3.01), abs=0.01)


def test_output_error_stays_finite():
    y = torch.ones(4)
    assert [output_error([[y]], [[each]]) for each in (1.5 * y, y[:2], y * torch.nan)] == [0.5, 1, 1e6]


def test_more_loss_is_never_milder():
    verdicts = [judge(replace(FOUND, loss=loss), EFFORT).fine for loss in (-0.1, 0, 0.03, 0.031, 0.5)]
    assert verdicts == [True, True, True, False, False]
    assert [judge(replace(FOUND, loss=0.02), EFFORT, limit).fine for limit in (0.01, 0.05)] == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_error": 0.8}, "by 80%"),
        ({"truth": "labels", "metrics": [Metric("mAP50", 0.025, 0.025)]}, "float model itself"),
        ({"truth": "labels", "task": "classification", "metrics": [Metric("accuracy", 0, 0)]}, "float model itself"),
        ({"truth": "function", "task": "custom", "metrics": [Metric("Score", 0, 0)]}, "float model itself"),
    ],
)
def test_no_loss_is_not_fine_where_it_means_nothing(changes, message):
    verdict = judge(replace(FOUND, **changes), EFFORT)
    assert (verdict.fine, message in verdict.reason) == (False, True)


def test_the_advice_is_what_has_not_been_tried():
    poor = replace(FOUND, loss=0.2)
    first, later = (
        str(judge(replace(poor, images=9), Effort(70, 0, False))),
        str(judge(poor, replace(EFFORT, wide_layers=4))),
    )
    words = ("--steps 0", "--images", "rough", "--high-precision 8", "--steps 1600")
    assert [(each in first, each in later) for each in words] == [(True, False)] * 3 + [(False, True)] * 2


@pytest.mark.parametrize(
    ("truth", "task", "images", "factor"),
    [
        ("float", "detection", 16, 3),
        ("float", "detection", 64, 2),
        ("labels", "detection", 16, 1),
        ("float", "other", 16, 1),
    ],
)
def test_only_an_estimated_loss_gets_a_margin(truth, task, images, factor):
    assert cautious_loss(replace(FOUND, truth=truth, task=task, images=images, loss=0.25)) == factor / 4
