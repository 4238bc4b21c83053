"""`calitune evaluate` and `calitune recalibrate`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from sklearn.metrics import log_loss

from calitune import CalituneError, Predictor
from calitune.bundle import open_bundle
from calitune.core.callers import SiteCaller
from calitune.core.errors import plain_errors
from calitune.core.files import sha256
from calitune.deployment.site import evaluate_site

pytestmark = pytest.mark.slow


def predicted(bundle, folder):
    """The probabilities, and the classes that the folders name."""
    predictions = list(Predictor(bundle).predict(folder))
    truth = np.array([int(p.path.split("/")[-2]) for p in predictions])
    return np.array([[*p.probabilities.values()] for p in predictions]), truth


def nll(bundle, folder):
    probabilities, truth = predicted(bundle, folder)
    return log_loss(truth, probabilities, labels=range(10))


@pytest.fixture
def overconfident(bundle):
    described = open_bundle(bundle)
    sharper = described.calibration.replace(temperature=described.calibration.temperature / 4)
    described.replace(calibration=sharper).save(bundle / "bundle.json")
    return bundle


@pytest.fixture(scope="module")
def skewed(site, tmp_path_factory):
    """Nearly all are 3 or 8."""
    folder = shutil.copytree(site, tmp_path_factory.mktemp("skewed") / "site")
    for digit in "01245679":
        for file in sorted(folder.glob(f"{digit}/*"))[1:]:
            file.unlink()
    return folder


def test_evaluate_agrees_with_predict_and_names_a_target_that_fails(
    calitune, overconfident, site, tmp_path
):
    result = calitune("evaluate", overconfident, site, "--json", "--out", tmp_path / "out")
    figures, predictions = json.loads(result.stdout), list(Predictor(overconfident).predict(site))
    assert figures["rows"] == 400
    right = np.mean([p.label == p.path.split("/")[-2] for p in predictions])
    assert figures["accuracy"] == pytest.approx(right)
    assert figures["referred"] == pytest.approx(np.mean([p.refer for p in predictions]))
    assert figures["nll"] == pytest.approx(nll(overconfident, site), abs=1e-3)
    assert figures["targets"]["coverage"] == "missed" and 0.5 < figures["auroc"] < 1
    assert "target_missed" in [finding["code"] for finding in figures["findings"]]
    assert "bundle on site" in (tmp_path / "out/report.html").read_text()


def test_a_table_and_a_graph_give_what_folders_and_the_bundle_give(
    calitune, made, graph, skewed, tmp_path
):
    folder = shutil.copytree(skewed, tmp_path / "site")
    lines = [f"{file.name};{file.parent.name}" for file in sorted(folder.glob("*/*"))]
    (folder / "truth.csv").write_text("\r\n".join(["image;dx", *lines]), encoding="utf-8-sig")
    columns = ["-S", "data.path_column=image", "-S", "data.label_column=dx"]
    new = calitune("evaluate", graph, folder, "--table", "truth.csv", *columns, "--json").stdout
    old = calitune("evaluate", made, skewed, "--json").stdout
    for key in ("rows", "accuracy", "nll", "ece", "referred"):
        assert json.loads(new)[key] == pytest.approx(json.loads(old)[key], abs=1e-3)


def test_labels_mend_an_overconfident_bundle_and_keep_its_weights(
    calitune, overconfident, site, tmp_path
):
    other, new = tmp_path / "other", tmp_path / "new"
    half = shutil.copytree(site, tmp_path / "half")
    for file in sorted(half.glob("*/*"))[::2]:
        (other / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(other / file.parent.name / file.name)
    said = calitune("recalibrate", overconfident, half, "--out", new).stdout
    assert "Out of fold" in said and "NLL is significantly lower" in said
    assert nll(new, other) < 0.7 * nll(overconfident, other)
    for name in ("weights.safetensors", "model.json", "familiarity.safetensors"):
        assert sha256(new / name) == sha256(overconfident / name)
    [step] = open_bundle(new).provenance.recalibrations
    assert (step.method, step.data, step.images) == ("labelled", "half", 200)
    assert step.parent_sha256 == sha256(overconfident / "bundle.json")


def test_the_advised_recalibration_runs_and_is_not_advised_again(
    calitune, overconfident, site, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number, file in enumerate(sorted(site.glob("*/*"))):
        folder = Path(["first", "second"][number % 2], file.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    said = calitune("evaluate", overconfident, "first").stdout
    advised = shlex.split(re.search(r"^   calitune (recalibrate .*)", said, re.M)[1])
    assert calitune(*advised).exit_code == 0
    result = evaluate_site(SiteCaller(Path(advised[-1]), Path("second")))
    assert result.evaluation.is_recalibrated
    assert "missed" not in {check.verdict for check in result.evaluation.shipped.targets.values()}
    assert "calitune recalibrate" not in calitune("evaluate", advised[-1], "second").stdout


def test_a_stated_prevalence_follows_bayes_rule(calitune, made, skewed, tmp_path):
    stated = ["--prevalence", "3=45%", "--prevalence", "8 = 0.45"]
    said = calitune("recalibrate", made, *stated, "--out", tmp_path / "new").stdout
    assert "assumes" in said and "no longer checked" in said
    old = np.array(open_bundle(made).calibration.frequencies)
    shares = old * 0.1 / (1 - old[[3, 8]].sum())
    shares[[3, 8]] = 0.45
    expected = predicted(made, skewed)[0] * shares / old
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(predicted(tmp_path / "new", skewed)[0], expected, atol=1e-6)
    later = calitune("predict", tmp_path / "new", skewed, "--out", tmp_path / "a.csv")
    assert "no longer checked" in later.stderr


def test_prevalences_are_estimated_from_unlabelled_images(calitune, made, skewed, tmp_path):
    calitune("recalibrate", made, "--unlabelled", skewed, "--out", tmp_path / "new")
    shares = np.array(open_bundle(tmp_path / "new").calibration.frequencies)
    assert shares[[3, 8]].sum() > 0.7
    assert nll(tmp_path / "new", skewed) < 0.85 * nll(made, skewed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of"),
        (["--prevalence", "3=45"], "above 0 and below 1"),
        (["--prevalence", "3=0,4"], "such as ill=0.05"),
        (["--prevalence", "cat=0.4"], "no class 'cat'"),
        (["--prevalence", "3=0.6", "--prevalence", "8=0.6"], "add up to 1.2"),
        (["--prevalence", "3=0.1", "--prevalence", "3=0.2"], "twice"),
        (["{site}", "-S", "data.image_size=99"], "would change nothing"),
        (["{site}", "-S", "data.split_by=name"], "would change nothing"),
        (["{site}/3"], "class"),
        (["--unlabelled", "{site}/none"], "0 readable images"),
    ],
)
def test_recalibrate_refuses_bad_arguments_and_writes_nothing(
    calitune, made, site, tmp_path, arguments, message
):
    words = [word.format(site=site) for word in arguments]
    with pytest.raises(CalituneError, match=message):
        calitune("recalibrate", made, *words, "--out", tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_bundle_is_never_overwritten(calitune, bundle):
    with pytest.raises(CalituneError, match="no empty folder"):
        calitune("recalibrate", bundle, "--prevalence", "3=0.5", "--out", bundle)


@pytest.mark.parametrize("command", ["evaluate", "recalibrate"])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_scratch_pictures_are_unmapped_before_they_are_deleted(
    calitune, made, skewed, tmp_path, monkeypatch, command, is_interrupted
):
    rmtree, removed, mapped = shutil.rmtree, [], []

    def watched(folder, **options):
        removed.extend(Path(folder).rglob("*.npy"))
        mapped.extend(m.path for m in psutil.Process().memory_maps() if str(folder) in m.path)
        rmtree(folder, **options)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "rmtree", watched)
    if is_interrupted:
        monkeypatch.setattr("calitune.deployment.site.scores_of", interrupt)
    result = calitune(command, made, skewed, "--out", tmp_path / "out")
    assert removed and not mapped
    assert bool(result.exit_code) == is_interrupted != any(tmp_path.iterdir())


def test_evaluate_scores_the_known_classes_and_counts_the_others(
    calitune, made, site, noise, tmp_path
):
    before = json.loads(calitune("evaluate", made, site, "--json").stdout)
    folder = shutil.copytree(site, tmp_path / "site")
    shutil.copytree(site / "3", folder / "_3")
    (folder / "snow").mkdir()
    for number, picture in enumerate(noise):
        Image.fromarray(picture).save(folder / f"snow/{number}.png")
    result = calitune("evaluate", made, folder, "--json", "--out", tmp_path / "out")
    figures, threes = json.loads(result.stdout), list(Predictor(made).predict(site / "3"))
    assert before["unknown_classes"] == {} and figures["classes"] == before["classes"]
    for name in ("rows", "accuracy", "nll", "referred"):
        assert figures[name] == pytest.approx(before[name], abs=1e-4)
    referred = pytest.approx(np.mean([p.refer for p in threes]), abs=1e-5)
    assert figures["unknown_classes"] == {
        "_3": {"rows": len(threes), "referred": referred},
        "snow": {"rows": 20, "referred": 1},
    }
    findings = evaluate_site(SiteCaller(made, folder)).findings
    [found] = [each for each in findings if each.code == "unknown_classes"]
    assert found.counts == {"_3": (sum(not p.refer for p in threes), len(threes)), "snow": (0, 20)}
    known, counted = (each["shipped"]["decided_accuracy"] for each in (before, figures))
    assert (counted["count"], counted["rows"]) == (
        known["count"],
        known["rows"] + found.counts["_3"][0],
    )
    assert found.misspelt == {"_3": "3"}
    [message] = [f["message"] for f in figures["findings"] if f["code"] == "unknown_classes"]
    assert "'_3' looks like a misspelling of '3'" in message
    assert "images escape referral" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(CalituneError, match=r"does not know.*misspelling of '3'"):
        calitune("recalibrate", made, folder, "--out", tmp_path / "new")

    shutil.move(folder / "snow", (only_new := tmp_path / "only") / "snow")
    figures = json.loads(calitune("evaluate", made, only_new, "--json").stdout)
    assert figures["rows"] == 0 and list(figures["unknown_classes"]) == ["snow"]
    assert "0 of 20 images escape" in calitune("evaluate", made, only_new).stdout


def test_a_least_confidence_refers_more_and_changes_no_label(calitune, made, site, tmp_path):
    for name, least in {"usual": 0, "strict": 0.97}.items():
        option = f"decision.min_confidence={least}"
        calitune("recalibrate", made, site, "--out", tmp_path / name, "-S", option)
    usual, strict = (list(Predictor(tmp_path / x).predict(site / "8")) for x in ("usual", "strict"))
    assert [p.label for p in strict] == [p.label for p in usual]
    assert [p.refer for p in strict] == [p.refer or p.confidence < 0.97 for p in usual]
    assert sum(p.refer for p in strict) > sum(p.refer for p in usual)
    assert open_bundle(tmp_path / "strict").familiarity.rows == 400
    assert sum(open_bundle(tmp_path / "strict").familiarity.reference.rows) == 400


def test_evaluate_and_predict_agree_about_drift(calitune, made, site, noise, tmp_path):
    folder, verdicts = shutil.copytree(site / "3", tmp_path / "site/3").parent, []
    for strange in (noise[:7], noise):
        for number, picture in enumerate(strange):
            Image.fromarray(picture).save(folder / f"3/noise{number}.png")
        findings = json.loads(calitune("evaluate", made, folder, "--json").stdout)["findings"]
        said = calitune("predict", made, folder, "--out", tmp_path / "a.csv").stderr
        verdicts.append(
            (any(f["code"] == "unfamiliar_images" for f in findings), "drifted" in said)
        )
    assert verdicts == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("report.html", "evaluate {made} {site} --out {folder}"),
        ("labels.csv", "predict {made} {site} --out {file}"),
        ("model.onnx", "export {made} {file}"),
        ("model.onnx", "export {made} {file} --int8"),
    ],
)
def test_a_users_own_file_is_not_overwritten_by_an_output(
    calitune, made, site, tmp_path, name, words
):
    file = tmp_path / name
    file.write_text("path,label\nmine")
    names = {"made": made, "site": site, "file": file, "folder": tmp_path}
    with pytest.raises(CalituneError, match="not overwritten"):
        calitune(*(word.format(**names) for word in words.split()))
    assert file.read_text() == "path,label\nmine"


def test_an_interrupted_predict_leaves_nothing_and_finishes_when_run_again(
    calitune, made, site, tmp_path, monkeypatch
):
    out = tmp_path / "maps"
    command = "predict", made, site / "3", "--out", out / "a.csv", "--heatmaps", out
    save, saved = Image.Image.save, []

    def third_fails(picture, *arguments):
        saved.append(save(picture, *arguments))
        if len(saved) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Image.Image, "save", third_fails)
    assert calitune(*command).exit_code and not any(tmp_path.iterdir())
    (out / ".partial-new").mkdir(parents=True)  # as a killed run leaves it
    assert calitune(*command).exit_code == 0
    assert (
        len(list(out.glob("[!.]*"))) == len(list(site.glob("3/*"))) + 1 and (out / "a.csv").exists()
    )


def test_links_are_followed_and_long_names_work_or_are_refused(calitune, made, site, tmp_path):
    for name, words in {
        "a.csv": ["predict", made, site / "3"],
        "new": ["recalibrate", made, "--prevalence", "3=0.5"],
    }.items():
        link, real = tmp_path / name, tmp_path / name.rjust(250, "x")
        link.symlink_to(real)
        calitune(*words, "--out", link)
        assert link.is_symlink() and real.exists()
        with pytest.raises(SystemExit, match="too long"), plain_errors():
            calitune(*words, "--out", tmp_path / name.rjust(300, "x"))
    assert len(list(tmp_path.glob("[!.]*"))) == 4


@pytest.fixture
def recalibrated(calitune, made, site, tmp_path):
    """A bundle that was recalibrated on the site's digits 0 to 4."""
    folder = shutil.copytree(site, tmp_path / "first", ignore=shutil.ignore_patterns(*"56789"))
    calitune("recalibrate", made, folder, "--out", tmp_path / "new")
    return tmp_path / "new", folder, len(list(folder.glob("*/*")))


def test_evaluate_sets_aside_what_recalibrated_a_bundle_or_its_graph(calitune, recalibrated, site):
    bundle, folder, count = recalibrated
    calitune("export", bundle, graph := bundle.with_suffix(".onnx"))
    for model in (bundle, graph):
        figures = json.loads(calitune("evaluate", model, site, "--json").stdout)
        assert figures["seen"] + figures["rows"] == 400 and count <= figures["seen"] < count + 5
    figures = json.loads(calitune("evaluate", bundle, folder, "--json").stdout)
    assert (figures["seen"], figures["rows"]) == (count, 0) and "accuracy" not in figures
    assert [finding["code"] for finding in figures["findings"]] == ["seen_images"]


def test_recalibrate_is_refused_if_too_few_images_are_new(calitune, recalibrated, site, tmp_path):
    bundle, folder, count = recalibrated
    with pytest.raises(CalituneError, match=f"all {count} images"):
        calitune("recalibrate", bundle, folder, "--out", tmp_path / "again")
    for digit in "78":
        (folder / digit).mkdir()
        for file in sorted(site.glob(f"{digit}/*"))[:5]:
            shutil.copy(file, folder / digit)
    with pytest.raises(CalituneError, match=f"at least 20 .* the {count} that were set aside"):
        calitune("recalibrate", bundle, folder, "--out", tmp_path / "again")
    assert not (tmp_path / "again").exists()
