"""`calitune label`, by keyboard in a real browser."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from calitune.core import paths
from tests.labelling.conftest import PARAMS, read, saved, truth
from tests.pipeline.conftest import SMALL, Project

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

CALITUNE = [sys.executable, "-c", "from calitune.cli.main import main; main()"]
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def serve():
    """Start the command in the working directory. Returns its process and its address."""
    servers = []

    def serve():
        command, environment = [*CALITUNE, "label", "--no-browser"], Project(Path()).environment()
        servers.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        )
        return servers[-1], re.search(r"http://127\.0\.0\.1:\S+", servers[-1].stdout.readline())[0]

    yield serve
    for server in servers:
        server.kill()
        server.communicate()


@pytest.fixture
def visit(browser):
    """Open a tab. Afterwards, check that no script failed and nothing came from elsewhere."""
    context, errors, loaded = browser.new_context(), [], []
    context.set_default_timeout(120_000)
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: loaded.append(request.url))

    def visit(address):
        page = context.new_page()
        page.goto(address)
        page.wait_for_selector(".tile.current")
        return page

    yield visit
    context.close()
    assert errors == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in loaded)


def current(page):
    return page.inner_text("#preview-id")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def give(page, name):
    """By the key that the page lists for that class, or else as a new class."""
    names, keys = (page.locator(f"#classes {tag}").all_inner_texts() for tag in ("bdi", "kbd"))
    if name in names:
        return press(page, keys[names.index(name)].lower())
    press(page, "+")
    page.keyboard.insert_text(name)
    press(page, "Enter")


def settled(page):
    expect(page.locator("#saving")).to_have_text("Saved in corrections.csv")
    return saved()


def test_from_no_labels_through_two_batches_and_a_restart_to_a_model(
    project, serve, visit, monkeypatch
):
    for number in range(90, 130):
        image = Image.open(paths.UNLABELLED / f"{number - 90}.png")
        image.rotate(90).save(paths.UNLABELLED / f"{number}.png")
    settings = [part for setting in [*SMALL, "finetune.epochs=1"] for part in ("-S", setting)]
    Project(Path()).run(*CALITUNE, "init", "new", "--unlabelled", paths.UNLABELLED, *settings)
    monkeypatch.chdir("new")
    names = {"red": "red", "green": "green", "=blue": HOSTILE}

    server, address = serve()
    page = visit(address)
    expect(page.locator("#hint")).to_contain_text("no classes yet")
    for _ in range(40):
        give(page, names[truth(current(page))])
    press(page, "Enter")
    expect(page.locator("#done-text")).to_have_text("0 of 40")
    assert page.locator("#classes img, h2 img").count() == 0

    drawn = []
    for _ in range(16):
        press(page, "Enter")  # accepts nothing, since nothing is suggested
        drawn.append(current(page))
        give(page, names[truth(drawn[-1])])
    unclear = current(page)
    press(page, "?")
    press(page, *["Enter"] * page.locator(".group:has(.tile:not(.answered))").count())
    assert len(settled(page)) == 80
    server.kill()

    table = read(paths.CORRECTIONS).set_index("id")
    assert saved() == {id: names[truth(id)] for id in table.index} | {unclear: "cannot tell"}
    assert [id for id in table.index[40:] if table["picked"][id] == "random"] == drawn

    server, address = serve()
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("80 answers so far, 32 of them")
    assert current(page) not in table.index
    server.terminate()
    assert server.wait() == 0

    Project(Path()).dvc("repro")
    image = Path("..", paths.UNLABELLED, "2.png")
    Project(Path()).run(*CALITUNE, "predict", "models/bundle", image, "--out", "out.csv")
    assert list(read("out.csv")["label"]) == [HOSTILE]
    assert Project(Path()).json("metrics/summary.json")["shipped"]["val"]["accuracy"] > 0.9


def test_the_page_handles_undo_zoom_suspects_other_writers_and_a_failed_save(project, serve, visit):
    classes = {f"unlabelled/{number}.png": f"kind {number}" for number in range(38)}
    text = "id,new_label\n" + "".join(f"{id},{name}\n" for id, name in classes.items())
    paths.CORRECTIONS.write_text(text)
    server, address = serve()
    page, other = visit(address), visit(address)
    first = current(page)

    press(page, " ")
    expect(page.locator("#zoom img")).to_have_js_property("naturalWidth", 2048)
    press(page, " ", "/", "3", "7", "Enter")  # more classes than keys
    assert settled(page)[first] == "kind 37"
    press(page, "Backspace")
    assert settled(page) == classes and current(page) == first

    give(page, "kind 20")
    settled(page)
    give(other, "kind 21")
    expect(other.locator("#notice")).to_contain_text("was set to 'kind 20'")
    other.close()

    paths.CORRECTIONS.write_text(text)  # as an editor saves its old copy
    second = current(page)
    give(page, "kind 22")
    page.click("#restore")
    assert settled(page) == classes | {first: "kind 20", second: "kind 22"}

    paths.SUSPECTS.parent.mkdir()
    rows = "".join(f"unlabelled/{n}.png,kind {n},kind 9\n" for n in range(3))
    paths.SUSPECTS.write_text(f"id,label,suggested\n{rows}")
    page.click("#view-suspects")
    expect(page.locator("#done-text")).to_have_text("0 of 3")
    press(page, "=", "Delete", "Enter")
    assert list(settled(page).values())[:3] == ["kind 0", "leave out", "kind 9"]

    page.click("#view-batch")
    server.kill()
    server.wait()
    give(page, "kind 1")
    expect(page.locator("#notice")).to_contain_text("1 answer could not be saved")
    expect(page.locator(".tile.failed")).to_have_text("Not saved")
    expect(page.locator("#done-text")).to_have_text("2 of 40")


def test_a_second_tab_neither_replaces_nor_undoes_the_first_ones_answer(project, serve, visit):
    paths.CORRECTIONS.write_text("id,new_label\nunlabelled/0.png,red\nunlabelled/1.png,green\n")
    _, address = serve()
    page, other = visit(address), visit(address)
    press(page, "ArrowRight")
    shared = current(page)
    give(page, "red")
    settled(page)
    give(other, "green")  # the reply tells this tab of the other's answer to its next image
    settled(other)
    assert current(other) == shared
    give(other, "green")
    expect(other.locator("#notice")).to_contain_text("was set to 'red'")
    press(other, "Backspace")
    assert settled(other)[shared] == "red"
    give(other, "green")  # now that it has been told
    assert settled(other)[shared] == "green"


def test_the_page_toggles_the_labels_of_a_multi_label_image(project, serve, visit):
    paths.PARAMS.write_text(PARAMS % "multi")
    rows = "".join(
        f"unlabelled/{n}.png,{['red|round', 'green', 'round'][n % 3]}\n" for n in range(12)
    )
    paths.CORRECTIONS.write_text(f"id,new_label\n{rows}")
    page = visit(serve()[1])
    first = current(page)
    for name in ("red", "green", "square", "red"):
        give(page, name)
    press(page, "Enter")
    second = current(page)
    press(page, "-")
    assert [settled(page)[id] for id in (first, second)] == ["green|square", "no label"]

    group = page.locator(".group", has=page.get_by_text("red, round?"))
    ids = [image.get_attribute("alt") for image in group.locator("img").all()]
    group.locator(".tile").first.click()
    give(page, "round")
    press(page, "Enter")
    assert len(ids) > 1
    assert [settled(page)[id] for id in ids] == ["red"] + ["red|round"] * (len(ids) - 1)
