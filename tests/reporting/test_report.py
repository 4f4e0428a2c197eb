import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.reporting import Report
from tests.models import TinyResNet, assert_same_state, calibrated, conv, photos, settle_norms

STORED = Path(__file__).parents[1] / "data/report_v1.json"
HOSTILE = "<script>document`title=1`</script><img src=x onerror=alert(1)>[red]图"


def test_the_figures_are_those_of_plain_torch(device):
    x = photos(48).to(device)
    exact = settle_norms(TinyResNet().to(device), x)
    model = calibrated(exact, x)
    with torch.no_grad():
        outputs = [exact(x), model(x)]
        bw.finetune(model, x, steps=2, progress=False)
        outputs.append(model(x))
    labels, before = torch.randint(5, (48,)), copy.deepcopy(model.state_dict())
    report = bw.report(model.train(), list(zip(x.split(24), labels.split(24), strict=True)))
    assert_same_state(model.state_dict(), before)
    assert (report.examples, report.detailed_examples) == (48, 32)
    for stage, y in zip(report.stages, outputs, strict=True):
        divergence = F.kl_div(y.log_softmax(1), outputs[0].softmax(1), reduction="batchmean")
        assert stage.divergence == pytest.approx(float(divergence), rel=0.2, abs=1e-6)
        assert stage.accuracy == pytest.approx(float((y.argmax(1).cpu() == labels).float().mean()), abs=0.03)
    sqnr = 10 * (outputs[0][:32].square().sum() / (outputs[2] - outputs[0])[:32].square().sum()).log10()
    cosine = F.cosine_similarity(outputs[0][:32].flatten(), outputs[2][:32].flatten(), 0)
    assert report.layers[-1].sqnr[1] == pytest.approx(float(sqnr), abs=0.3)
    assert report.layers[-1].cosine[1] == pytest.approx(float(cosine), abs=2e-5)
    with pytest.warns(bw.BitwrightWarning, match="no accuracy"):
        few = bw.report(model, [(x[:4], labels[:4] + 5)])
    assert (few.stages[2].accuracy, few.stages[2].sqnr) == (None, pytest.approx(few.layers[-1].sqnr[1]))


def test_histograms_count_what_is_flushed_and_clipped():
    model = calibrated(nn.Linear(10, 2), torch.ones(1, 10))
    x = torch.tensor([[0, 0, 1e-3, -1e-3, 1e-9, 0.3, -0.3, 1, 1.5, -90]])
    found = bw.report(model, x).histograms[0]
    assert (found.zero, found.flushed, found.clipped) == (0.2, 0.3, 0.2)
    assert {at: share for at, share in enumerate(found.shares) if share} == {
        0: 0.1,
        8: 0.2,
        24: 0.2,
        28: 0.1,
        29: 0.1,
        31: 0.1,
    }


@pytest.fixture
def hostile():
    model = nn.Sequential(conv(3), nn.SiLU())
    model.add_module(HOSTILE, nn.Sequential(conv(), nn.ELU(), conv()))
    bw.finetune(bw.prepare(model, photos(1)), photos(16), steps=1, progress=False)
    return bw.report(model, photos(4))


def test_json_keeps_everything(hostile, tmp_path):
    hostile.save(tmp_path / "new" / "r.JSON")
    assert Report.load(tmp_path / "new" / "r.JSON") == hostile
    assert "[red]" in str(hostile)


def test_outputs_that_are_not_finite_still_give_a_report(tmp_path):
    model = calibrated(TinyResNet().eval(), photos(4))
    with pytest.warns(bw.BitwrightWarning, match="NaN or infinity"):
        report = bw.report(model, photos(4).index_fill(3, torch.tensor(0), torch.inf))
    for name in ("r.json", "r.html"):
        report.save(tmp_path / name)
    assert Report.load(tmp_path / "r.json").stages[1].sqnr == -120


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_whole(tmp_path, version):
    stored = STORED.with_name(f"report_v{version}.json")
    Report.load(stored).save(tmp_path / "r.json")
    old, new = (json.loads(path.read_text("utf-8")) for path in (stored, tmp_path / "r.json"))
    assert old.pop("version") == version
    assert all(old[key] for key in old if key != "frozen")
    old["rows"] = [{"scale": None, "zero_point": None} | row for row in old["rows"]]
    assert {key: new[key] for key in old} == old


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"format": 1}, "format mark"),
        ({"rows": [{}]}, "'site' is missing"),
        ({"floats": 3}, "list"),
    ],
)
def test_other_files_are_refused(tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(STORED.read_text("utf-8")) | change))
    with pytest.raises(bw.BitwrightError, match=message):
        Report.load(tmp_path / "r.json")
    with pytest.raises(bw.BitwrightError, match=r"\.html or \.json"):
        Report.load(STORED).save(tmp_path / "r.pdf")


def test_the_page_in_a_browser(hostile, tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("BITWRIGHT_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on the PATH, or BITWRIGHT_BROWSER")
    hostile.save(tmp_path / "r.html")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page, fetched, complaints = browser.new_page(viewport={"width": 380, "height": 800}), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((tmp_path / "r.html").as_uri())
        assert (len(fetched), complaints, page.locator("script, img").count()) == (1, [], 0)
        page.click("#layers summary")
        for section in ("layers", "sensitivity", "histograms", "floats", "sites"):
            assert HOSTILE in page.inner_text(f"#{section}")
        assert "Fine-tuned" in page.inner_text("#outputs")
        assert page.locator("figure path").evaluate_all("all => all.map(e => e.getBBox().height)") == [40] * 7
        assert page.locator(".chart circle").count() == 2 * len(hostile.layers)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
