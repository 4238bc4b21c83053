"""`calitune label` in a real browser. The page's clock moves only when a test says so."""

import io
import mimetypes
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect

from calitune import web
from calitune.core import paths
from calitune.labelling.page import create_app
from calitune.labelling.session import open_session
from tests.labelling.conftest import PARAMS, read, saved, truth
from tests.pipeline.conftest import SMALL, Project

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

CALITUNE = [sys.executable, "-c", "from calitune.cli.main import main; main()"]
HOSTILE = "<img src=x onerror=alert(1)>"


@contextmanager
def serving(batch=10, token="secret", port=0):
    """Serve the page from a thread, which spares each test the start of a process."""
    with web.listen(web.LOOPBACK, port) as listener, open_session() as session:
        config = uvicorn.Config(create_app(session, token, batch), log_level="warning")
        server, address = uvicorn.Server(config), f"{web.address_of(listener)}/?token={token}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def start(project):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving(**options))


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
    context, errors, loaded = browser.new_context(viewport={"width": 1366, "height": 768}), [], []
    context.add_init_script("window.now = 1e6; Date.now = () => window.now")
    context.set_default_timeout(120_000)
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: loaded.append(request.url))

    def visit(address):
        page = context.new_page()
        page.goto(address)
        return ready(page)

    yield visit
    context.close()
    assert errors == []
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in loaded)


def ready(page):
    """Wait until the pictures are there, and a person has had time to look."""
    expect(page.locator(".tile.current")).to_be_visible()
    page.evaluate(
        """Promise.all([...document.querySelectorAll(".tile img[loading=eager], .tile.current img")]
            .map((image) => image.decode())).then(() => new Promise(requestAnimationFrame))"""
    )
    return later(page)


def later(page):
    page.evaluate("window.now += 1000")
    return page


def answer_in_file(numbers, name=truth):
    answers = {f"unlabelled/{n}.png": name(f"{n}.png") for n in numbers}
    rows = "".join(f"{id},{cell}\n" for id, cell in answers.items())
    paths.CORRECTIONS.write_text(f"id,new_label\n{rows}")
    return answers


def keys_of(page):
    names, keys = (page.locator(f"#classes {tag}").all_inner_texts() for tag in ("bdi", "kbd"))
    return {name: key.lower() for name, key in zip(names, keys, strict=True)}


def group_of(page, title):
    return page.locator(".group", has=page.get_by_role("heading", name=title, exact=True))


def ids_in(locator):
    return locator.locator(".tile img").evaluate_all("(all) => all.map((image) => image.alt)")


def current(page):
    return page.inner_text("#preview-id")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def give(page, name):
    """By the key that the page lists for that class, or else as a new class."""
    if key := keys_of(page).get(name):
        return press(page, key)
    press(page, "+")
    page.keyboard.insert_text(name)
    press(page, "Enter")


def settled(page):
    expect(page.locator("#saving")).to_have_text("Saved in corrections.csv")
    return {id: cell.removeprefix("'") for id, cell in saved().items()}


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
    press(later(page), "Enter")
    expect(page.locator("#done-text")).to_have_text("0 of 40")
    ready(page)
    assert page.locator("#classes img, h2 img").count() == 0

    drawn = []
    for _ in range(16):
        press(later(page), "Enter")  # accepts nothing, since nothing is suggested
        drawn.append(current(page))
        give(page, names[truth(drawn[-1])])
    unclear = current(page)
    press(page, "?")
    for _ in range(5):
        press(later(page), "Shift+Enter")
    assert len(settled(page)) == 80
    server.kill()
    server.wait()
    origin = address.partition("?")[0]

    table = read(paths.CORRECTIONS).set_index("id")
    assert saved() == {id: names[truth(id)] for id in table.index} | {unclear: "cannot tell"}
    assert [id for id in table.index[40:] if table["picked"][id] == "random"] == drawn

    server, address = serve()
    page = visit(address)
    expect(page.locator("#progress")).to_contain_text("80 answers so far, 32 of them")
    assert current(page) not in table.index and address.startswith(origin)
    server.terminate()
    assert server.wait() == 0

    Project(Path()).dvc("repro")
    image = Path("..", paths.UNLABELLED, "2.png")
    Project(Path()).run(*CALITUNE, "predict", "models/bundle", image, "--out", "out.csv")
    assert list(read("out.csv")["label"]) == [HOSTILE]
    assert Project(Path()).json("metrics/summary.json")["shipped"]["val"]["accuracy"] > 0.9


def test_a_double_click_or_enter_answers_once_and_only_what_was_shown(start, visit):
    known = answer_in_file(range(12))
    page = visit(start(batch=40))
    first = current(page)
    page.locator("#classes button[value=red]").dblclick()
    known[first] = "red"
    assert settled(page) == known

    group = group_of(page, "green?")
    ids = ids_in(group)
    group.locator(".tile").first.click()
    press(page, "Enter", "Enter", "Shift+Enter")
    known[ids[0]] = "green"
    assert len(ids) > 2 and settled(page) == known
    expect(page.locator("#hint")).to_contain_text("ignored")

    page.locator("#size").fill("400")  # only two fit the screen
    press(later(page), "Shift+Enter", "Shift+Enter")
    accepted = settled(page).keys() - known.keys()
    assert 0 < len(accepted) <= 2 and accepted < set(ids)

    page.route("**/picture?*", lambda route: route.abort())
    known = settled(page)
    page.reload()
    expect(page.locator(".tile.current")).to_be_visible()
    give(page, "red")
    expect(page.locator("#hint")).to_contain_text("has not been shown")
    assert settled(page) == known


def test_keys_work_in_any_layout_and_outlast_a_reload(start, visit, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")  # as on many a Windows
    horse, cat = "\u0627\u0633\u0628", "\u06af\u0631\u0628\u0647"
    page = visit(start())
    for name in (horse, cat, "dog", horse):
        give(page, name)
        settled(page)
    page.locator(".tile").first.click()
    give(page, cat)  # which is now the first class in the file
    settled(page)
    page.reload()
    assert keys_of(ready(page)) == {horse: "1", cat: "2", "dog": "d"}

    device = page.context.new_cdp_session(page)
    for key, code, shift, meant in [
        ("\u06f2", "Digit2", False, cat),  # Persian
        ("\u06cc", "KeyD", False, "dog"),
        ("\u061f", "Slash", True, "cannot tell"),
        ("&", "Digit1", False, horse),  # French
        ("d", "KeyH", False, "dog"),  # Dvorak
    ]:
        id = current(page)
        event = {"type": "keyDown", "key": key, "code": code, "modifiers": 8 * shift}
        device.send("Input.dispatchKeyEvent", event)
        assert settled(page)[id] == meant


def test_answers_are_searched_and_changed_and_classes_renamed_and_merged(start, visit):
    known = answer_in_file(range(60), lambda name: truth(name).replace("green", "gren"))
    page = visit(start())
    give(page, "green")
    expect(page.locator("#notice")).to_contain_text("'green' (1 labelled) is spelt nearly as")
    known, keys = settled(page), keys_of(page)

    page.click("#view-answers")
    group_of(page, "red").get_by_text("Show more").click()
    assert set(ids_in(group_of(page, "red"))) == {id for id in known if known[id] == "red"}
    page.fill("#search", "/42.")
    press(ready(page), "Enter")
    assert ids_in(page) == ["unlabelled/42.png"]
    give(page, "=blue")
    known["unlabelled/42.png"] = "=blue"
    assert settled(page) == known

    page.fill("#search", "")
    for old, new in (("gren", "green"), ("red", "Red"), ("=blue", "navy")):
        group_of(page, old).locator(".rename").click()
        page.keyboard.insert_text(new)
        press(page, "Enter")
        known = {id: new if name == old else name for id, name in known.items()}
    assert settled(page) == known
    assert keys_of(page) == {"green": keys["green"], "Red": keys["red"], "navy": keys["=blue"]}
    press(page, "Backspace")
    assert "navy" not in settled(page).values() and keys_of(page)["=blue"] == keys["=blue"]
    page.click("#view-batch")
    assert "gren?" not in page.locator("h2").all_inner_texts()


def test_many_classes_are_found_by_name_and_leave_the_preview_its_size(start, visit):
    known = answer_in_file(range(38), lambda name: f"kind {Path(name).stem}")
    page = visit(start())
    first = current(page)
    assert page.locator("#preview").bounding_box()["height"] > 240
    press(page, "/", "3", "7", "Enter")  # more classes than keys
    assert settled(page)[first] == "kind 37"
    press(page, "Backspace")
    assert settled(page) == known and current(page) == first

    press(page, "/", *"zebra", "Enter")
    expect(page.locator("#finder-empty")).to_be_visible()
    page.click("#finder-cancel")
    page.click("#new-class")
    page.mouse.click(300, 300)
    expect(page.locator("#finder")).to_be_hidden()
    press(page, "/", *"kinf 25", "Enter")
    assert settled(page) == known | {first: "kind 25"}


@pytest.mark.parametrize("way_out", ["Enter", "Escape", "#finder-cancel", "beside"])
def test_the_finder_gives_up_the_keyboard_as_it_closes(start, visit, way_out):
    """A browser moves the focus only with its next frame, and a key can come before that."""
    answer_in_file(range(3))
    page = visit(start())
    page.evaluate(
        """() => {
            const finder = document.querySelector("#finder");
            const look = () => (window.hadFocus = finder.contains(document.activeElement));
            new MutationObserver(look).observe(finder, { attributeFilter: ["open"] });
        }"""
    )
    press(page, "+", "x")
    assert page.evaluate("window.hadFocus") is True
    if way_out == "beside":
        page.mouse.click(300, 300)
    elif way_out.startswith("#"):
        page.click(way_out)
    else:
        press(page, way_out)
    expect(page.locator("#finder")).to_be_hidden()
    assert page.evaluate("window.hadFocus") is False


def test_suspects_are_kept_left_out_or_corrected_and_a_doubt_erases_nothing(start, visit):
    answer_in_file(range(5), lambda name: f"kind {Path(name).stem}")
    paths.SUSPECTS.parent.mkdir()
    rows = "".join(f"unlabelled/{n}.png,kind {n},kind 4\n" for n in range(4))
    paths.SUSPECTS.write_text(f"id,label,suggested\n{rows}")
    page = visit(start())
    page.click("#view-suspects")
    expect(page.locator("#done-text")).to_have_text("0 of 4")
    press(ready(page), "=", "Delete", "?")
    press(later(page), "Enter")
    assert list(settled(page).values())[:4] == ["kind 0", "leave out", "kind 2", "kind 4"]
    expect(page.locator("#done-text")).to_have_text("4 of 4")


def test_two_tabs_get_different_images_and_both_hear_of_a_clash(start, visit):
    answer_in_file(range(70))
    address = start()
    page, other, third = visit(address), visit(address), visit(address)
    assert len({*ids_in(page), *ids_in(other)}) == 20
    expect(third.locator("#notice")).to_contain_text("no others are left")

    shared = current(third)
    owner = page if shared in ids_in(page) else other
    owner.get_by_alt_text(shared).click()
    give(owner, "red")
    settled(owner)
    expect(third.locator(".tile.current")).to_have_text("red")
    give(third, "green")
    expect(third.locator("#notice")).to_contain_text("was set to 'red'")
    expect(owner.locator("#notice")).to_contain_text(f"answered {shared} with green")
    press(third, "Backspace")
    assert settled(third)[shared] == "red"
    give(third, "green")  # now that it has been told
    assert settled(third)[shared] == "green"
    expect(owner.locator("#notice")).to_contain_text(f"of yours: {shared} to green")
    press(owner, "Backspace")
    expect(owner.locator("#notice")).to_contain_text("was set to 'green'")
    assert saved()[shared] == "green"


def test_unsaved_answers_are_said_to_be_so_and_outlast_a_reload_and_a_restart(project, visit):
    known = answer_in_file(range(3), lambda name: "red")
    with serving() as address:
        page, closed = visit(address), visit(address)
        paths.CORRECTIONS.write_text((text := paths.CORRECTIONS.read_text()) + "no.png,red\n")
        for _ in range(3):
            known[current(page)] = "red"
            give(page, "red")
        expect(page.locator("#trouble")).to_contain_text("line 5")
        press(page, "Escape")
        expect(page.locator("#saving")).to_have_text("3 answers not saved")
        expect(page.locator(".tile.failed")).to_have_text(["Not saved: red"] * 3)
        paths.CORRECTIONS.write_text(text)
        assert settled(page) == known

    for tab in (page, closed):
        known[current(tab)] = "red"
        give(tab, "red")
        expect(tab.locator("#saving")).to_have_text("1 answer not saved")
    closed.close()
    with serving(token="new", port=int(re.search(r":(\d+)", address)[1])) as new:
        expect(page.locator("#trouble")).to_contain_text("from an earlier run")
        old = page.context.new_page()
        old.goto(address)
        expect(old.locator("main")).to_contain_text("Open the one that it printed last")
        expect(visit(new).locator("#classes small")).to_have_text("8")
        assert settled(page) == known


def test_hundreds_of_answers_that_an_editor_dropped_are_put_back(project, start, visit):
    ids = [f"unlabelled/{'long name ' * 20}{n}.png" for n in range(300)]  # over 64 KiB to send
    for number, id in enumerate(ids):
        Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(Path("data", id))
    rows = "".join(f"{id},red,random\n" for id in ids)
    paths.CORRECTIONS.write_text(f"id,new_label,picked\n{rows}")
    page = visit(start())
    paths.CORRECTIONS.write_text("id,new_label\n")
    expect(page.locator("#lost")).to_contain_text("300 answers")
    press(page, "Escape")
    page.click("#restore")
    assert settled(page) == dict.fromkeys(ids, "red")
    assert set(read(paths.CORRECTIONS)["picked"]) == {"random"}


def test_answers_that_a_merge_left_in_dispute_are_settled_in_the_page(start, visit):
    ours, theirs = "unlabelled/0.png,red\nunlabelled/1.png,green", "unlabelled/0.png,green"
    paths.CORRECTIONS.write_text(f"id,new_label\n<<<<<<< a\n{ours}\n=======\n{theirs}\n>>>>>>> b\n")
    page = visit(start())
    expect(page.locator("#trouble")).to_contain_text("different answers for 1 image")
    first = current(page)
    give(page, "green")
    settled(page)
    page.click("#view-answers")
    expect(page.locator(".tile.current")).to_have_text("red or green")
    give(ready(page), "red")
    assert settled(page) == {"unlabelled/0.png": "red", "unlabelled/1.png": "green", first: "green"}
    assert len(read(paths.CORRECTIONS)) == 3
    expect(page.locator("#trouble")).to_be_hidden()


def test_zoom_shows_the_files_own_pixels_and_a_faint_mark(start, visit):
    shutil.rmtree(paths.UNLABELLED)
    paths.UNLABELLED.mkdir()
    values = np.full((700, 2100), 30_000, np.uint16)
    values[:, :100], values[:, -100:], values[350:352, 1050:1052] = 0, 60_000, 30_020
    Image.fromarray(values).save(paths.UNLABELLED / "0.png")
    page = visit(start())
    press(page, " ")
    expect(page.locator("#zoom-size")).to_contain_text("2100 \N{MULTIPLICATION SIGN} 700 px")

    def white_on_screen():
        shown = Image.open(io.BytesIO(page.locator("#zoom-frame").screenshot())).convert("L")
        return np.count_nonzero(np.array(shown) == 255)

    page.click("#zoom-own")
    assert white_on_screen() == 0
    page.click("#zoom-stretch")
    expect(page.locator("[type=number][name=white]")).to_have_value("30020")
    page.locator("#zoom img").evaluate("(image) => image.decode()")
    assert white_on_screen() == 4


def test_in_multi_label_data_keys_give_labels_and_enter_takes_one_image(start, visit):
    paths.PARAMS.write_text(PARAMS % "multi")
    cells = {"red": "red|round", "green": "green", "=blue": "round"}
    known = answer_in_file(range(12), lambda name: cells[truth(name)])
    page = visit(start(batch=40))
    first = current(page)
    for name in ("red", "red"):
        give(page, name)
    assert settled(page) == known
    for name in ("red", "green", "square", "red"):
        give(page, name)
    press(page, "Enter")
    second = current(page)
    press(page, "-")
    known |= {first: "green|square", second: "no label"}
    assert settled(page) == known

    group = group_of(page, "red, round?")
    ids = ids_in(group)
    group.locator(".tile").first.click()
    give(page, "round")
    press(page, "Enter")
    assert settled(page) == known | {ids[0]: "round"}
    press(later(page), "Shift+Enter")
    assert len(ids) > 2
    assert [settled(page)[id] for id in ids] == ["round"] + ["red|round"] * (len(ids) - 1)
