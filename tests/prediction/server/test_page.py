"""The server's page, in a browser."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from calitune import Predictor
from tests.prediction.server.clients import PATIENCE


@pytest.fixture
def page(browser):
    expect.set_options(timeout=1000 * PATIENCE)
    with closing(browser.new_page()) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def drop(page, name, content):
    script = """([name, content]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(content)], name));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [name, list(content)])
    return page.locator("article").first


@pytest.mark.slow
def test_the_page_asks_for_the_token_first_and_keeps_names_as_text(serve, page, made, image):
    address, name, loaded = str(serve(token="sesame").base_url), "<b>one.png", []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(address)
    expect(field := page.get_by_label("token")).to_be_visible()
    card = drop(page, name, image)
    expect(card).to_contain_text("Waiting for the token")
    assert not any(url.endswith("/predict") for url in loaded)
    field.fill("sesam")
    field.press("Enter")
    expect(page.locator("#login")).to_contain_text("wrong")
    field.fill("sesame")
    field.press("Enter")
    expect(card.locator("h2")).to_have_text(Predictor(made).predict_one(image).label)
    assert page.locator("article").count() == 1 and not field.is_visible()
    assert card.locator("small").inner_text() == name and card.locator("tr").count() == 5
    page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"hello"})
    expect(card).to_contain_text("not a known image format")
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(url.removeprefix("blob:").startswith(address) for url in loaded)


@pytest.mark.slow
def test_the_page_shows_a_label_that_is_not_among_the_most_probable(serve, page, image):
    page.goto(str(serve().base_url))
    probabilities = {str(digit): (9 - digit) / 45 for digit in range(10)}
    answer = {"label": "8", "confidence": 1 / 45, "probabilities": probabilities}
    page.route("**/predict", lambda route: route.fulfill(json=answer))
    card = drop(page, "a.png", image)
    expect(card.locator("td:first-child")).to_have_text(list("80123"))
    expect(card.locator("tr.label")).to_contain_text("2.2%")
    assert "“0” is more probable" in card.inner_text() and not page.is_visible("#login")


@pytest.mark.slow
def test_the_page_says_that_the_server_is_gone_and_tries_again(serve, page, made, image):
    page.goto(str(serve().base_url))
    page.route("**/*", lambda route: route.abort())
    card = drop(page, "a.png", image)
    expect(card).to_contain_text("The server cannot be reached")
    page.route("**/predict", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    card.get_by_text("Try again").click()
    expect(card).to_contain_text("status 502")
    page.unroute_all()
    card.get_by_text("Try again").click()
    expect(card.locator("h2")).to_have_text(Predictor(made).predict_one(image).label)
    assert not card.locator("button").is_visible()
