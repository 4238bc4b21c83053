"""The labelling page's server: whom it answers, and what it saves."""

import io
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from calitune.core import paths
from calitune.labelling import memory
from calitune.labelling.keys import KEYS, assign_keys
from calitune.labelling.page import create_app
from calitune.labelling.session import open_session
from tests.dataset.writers import dicom, tiff
from tests.labelling.conftest import PARAMS, read, saved, truth

ORIGIN = "http://127.0.0.1:8000"
FIRST, SECOND = "unlabelled/0.png", "unlabelled/1.png"


@pytest.fixture
def start(project):
    with ExitStack() as stack:

        def start():
            app = create_app(stack.enter_context(open_session()), "secret", 20)
            return TestClient(app, ORIGIN, headers={"Authorization": "Bearer secret"})

        yield start


def change(id, after, before=None, **more):
    return {"id": id, "before": before, "after": after, **more}


def send(client, *changes):
    return client.post("/answers", json=changes).raise_for_status().json()


def test_only_the_page_with_the_token_is_answered(start):
    client = start()
    stranger = TestClient(client.app, ORIGIN)
    requests = [
        ("GET", "/", {}),
        ("GET", "/picture", {"id": FIRST, "size": "small"}),
        *(("POST", path, {}) for path in ("/batch", "/suspects", "/answers")),
        ("POST", "/range", {"id": FIRST}),
        ("POST", "/close", {"tab": "a"}),
    ]

    def statuses(headers=None, **token):
        body = [change(FIRST, ["red"])]
        return {
            stranger.request(
                verb, path, params=query | token, headers=headers, json=body
            ).status_code
            for verb, path, query in requests
        }

    assert statuses() == statuses(token="guess") == {401}
    assert statuses({"Host": "other.example:8000"}, token="secret") == {400}
    for origin in ("http://other.example", "http://127.0.0.1:9000", "null"):
        assert statuses({"Origin": origin}, token="secret") == {403}
    assert saved() == {}
    assert statuses({"Origin": ORIGIN}, token="secret") == {200}
    assert saved() == {FIRST: "red"}


def test_nothing_but_the_projects_images_is_served(start):
    Image.new("RGB", (8, 8)).save("private.png")
    client = start()
    for id in ("private.png", "unlabelled/../../private.png", str(paths.PARAMS.absolute()), ""):
        assert client.get("/picture", params={"id": id, "size": "small"}).status_code == 400
    for path in ("/static/%2e%2e/page.py", "/docs", "/corrections.csv"):
        assert client.get(path).status_code == 404


def test_a_random_pick_is_sent_without_a_suggestion(start):
    client = start()
    send(client, *(change(t["id"], [truth(t["id"])]) for t in client.post("/batch").json()))
    tiles = client.post("/batch").json()
    drawn = [tile for tile in tiles if tile["random"]]
    assert len(drawn) == 8
    assert [(t["suggested"], t["label"]) for t in drawn] == [(None, None)] * 8
    assert all(t["suggested"] == [truth(t["id"])] for t in tiles if t not in drawn)

    send(client, change(drawn[0]["id"], ["green"]), change(drawn[0]["id"], None, ["green"]))
    send(start(), change(drawn[0]["id"], ["red"]))
    assert list(read(paths.CORRECTIONS).iloc[-1, :3]) == [drawn[0]["id"], "red", "random"]


def test_an_answer_given_elsewhere_is_not_overwritten(start):
    one, other = start(), start()
    send(one, change(FIRST, ["red"]))
    with paths.CORRECTIONS.open("a") as file:
        file.write("unlabelled/2.png,typed,\n")
    state = send(other, change(FIRST, ["green"]), change(SECOND, ["green"]))
    assert list(state["refused"]) == [FIRST]
    assert saved() == {FIRST: "red", "unlabelled/2.png": "typed", SECOND: "green"}

    assert not send(other, change(FIRST, ["green"], before=["red"]))["refused"]
    assert send(one, change(FIRST, None, before=["red"]))["refused"]  # the first tab's undo
    assert saved()[FIRST] == "green"


def test_changes_that_arrive_twice_count_once_and_a_bad_one_holds_back_no_other(start):
    client = start()
    changes = [change(FIRST, ["red"]), change(FIRST, ["rust"], ["red"])]
    send(client, *changes)
    bad = [
        change("unlabelled/2.png", ["no label"]),
        change("unlabelled/900.png", ["red"]),
        change("unlabelled/3.png", ["red"], picture="p" + "0" * 16),
    ]
    state = send(client, *changes, *bad, change(SECOND, ["green"]))
    assert set(state["refused"]) == {each["id"] for each in bad}
    assert saved() == {FIRST: "rust", SECOND: "green"}


def test_a_tab_keeps_its_batch_until_it_closes_or_falls_silent(start, monkeypatch):
    clients = dict(zip("abcd", [start(), start()] * 2, strict=True))  # as of two commands

    def batch(tab):
        return {tile["id"] for tile in clients[tab].post("/batch", params={"tab": tab}).json()}

    first = batch("a")
    assert not first & batch("b")
    for tab in "ab":
        clients[tab].post("/close", params={"tab": tab})
    assert batch("c") == first
    monkeypatch.setattr(memory, "TAB_SECONDS", -1)
    assert batch("d") == first


def test_a_class_keeps_its_key_as_others_come_and_go():
    keys = assign_keys(["10", "1", "dog", "\u0627\u0633\u0628"], {})
    assert keys == {"1": "1", "10": "0", "dog": "d", "\u0627\u0633\u0628": "2"}
    assert assign_keys(["deer", "dog"], keys)["dog"] == "d"
    assert assign_keys(["dog"], assign_keys(["cat"], keys))["dog"] == "d"
    assert assign_keys(["hound"], keys, [("dog", "hound")])["hound"] == "d"
    assert assign_keys(["1"], keys, [("dog", "1")])["1"] == "1"
    many = assign_keys([f"kind {n}" for n in range(40)], keys)
    assert sorted(many.values()) == sorted(KEYS)


def test_a_file_that_cannot_be_read_is_named_and_left_alone(start):
    client = start()
    paths.CORRECTIONS.write_text(text := "id,new_label\nunlabelled/900.png,red\n")
    reply = client.post("/answers", json=[change(FIRST, ["red"])])
    assert reply.status_code == 400 and "line 2" in reply.json()["detail"]
    assert paths.CORRECTIONS.read_text() == text


def test_multi_label_answers_are_sent_as_lists(start):
    paths.PARAMS.write_text(PARAMS % "multi")
    client = start()
    state = send(client, change(FIRST, ["b", "a, or c"]), change(SECOND, []))
    assert state["answers"] == {FIRST: ["a, or c", "b"], SECOND: []}
    for labels in (["a|b"], ["b", "Cannot tell"]):
        assert list(send(client, change(SECOND, labels, []))["refused"]) == [SECOND]
    assert saved() == {FIRST: "a, or c|b", SECOND: "no label"}


def test_an_answer_that_the_audit_doubts_is_offered_until_it_is_checked(start):
    client = start()
    send(client, change(FIRST, ["red"]), change(SECOND, ["green"]))
    paths.SUSPECTS.parent.mkdir()
    paths.SUSPECTS.write_text(f"id,label,suggested,score\n{FIRST},red,green,0.9\n")
    suspect = {"id": FIRST, "random": False, "suggested": ["green"], "label": ["red"]}
    [offered] = client.post("/suspects").json()
    assert suspect.items() <= offered.items()
    send(client, change(FIRST, ["red"], ["red"], checked=True))
    assert start().post("/suspects").json() == []


@pytest.mark.parametrize("suffix, write", [("dcm", dicom), ("tif", tiff)])
def test_deep_images_are_shown_through_the_projects_window(start, suffix, write):
    shutil.rmtree(paths.UNLABELLED)
    paths.UNLABELLED.mkdir()
    paths.PARAMS.write_text(
        (PARAMS % "auto").replace("image_size", "window: [1000, 2000], image_size")
    )
    for number in range(5):
        values = np.tile(np.repeat([number, 1500, 3000], 8), (24, 1)).astype(np.uint16)
        (paths.UNLABELLED / f"{number}.{suffix}").write_bytes(write(values))
    reply = start().get("/picture", params={"id": f"unlabelled/0.{suffix}", "size": "small"})
    shown = np.array(Image.open(io.BytesIO(reply.content)))
    assert np.allclose(shown[200, [50, 200, 350], 0], [0, 127.5, 255], atol=1)

    client, image = start(), {"id": f"unlabelled/0.{suffix}"}
    assert client.post("/range", params=image | {"left": 0.5}).json() == [1500, 3000]
    reply = client.get("/picture", params=image | {"size": "large", "black": 1400, "white": 1910})
    shown = np.array(Image.open(io.BytesIO(reply.content)))
    assert (shown[..., 0] == np.tile(np.repeat([0, 50, 255], 8), (24, 1))).all()
