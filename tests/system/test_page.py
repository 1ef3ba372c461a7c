import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.oracle import random_tokens
from support.servers import KEY, wait_until
from vsgl import SamplingParams

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=30_000)
        yield page
        assert not errors


def test_the_page_takes_the_key_chats_and_shows_a_burst(agent, page):
    base, fetched, sent = f"http://127.0.0.1:{agent.port}/", [], []

    def scripted(route):
        sent.append(route.request.post_data_json)
        script = {"regex": r"<think>hm</think><img src=x onerror=alert\(1\)>", "logit_bias": {300: -100}}
        route.continue_(post_data=json.dumps(sent[-1] | script))

    page.on("request", lambda request: fetched.append(request.url))
    page.route("**/v1/chat/completions", scripted)
    assert page.goto(base).status == 401
    expect(page.locator("#state")).to_contain_text("API key")
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    expect(page.locator("#processes")).to_contain_text(f"worker 0, pid {agent.child('worker-0')}: idle")

    for turn in (1, 2):
        page.fill("#question", f"<b>{turn}</b>")
        page.press("#question", "Enter")
        expect(page.locator(".usage")).to_have_count(turn)
        expect(page.locator("#send")).to_have_text("Send")
    assert [message["content"] for message in sent[1]["messages"]] == ["<b>1</b>", MARKUP, "<b>2</b>"]
    assert page.locator(".thought").all_inner_texts() == ["hm"] * 2
    assert (
        page.locator(".answer").all_inner_texts() == [MARKUP] * 2 and not page.locator("#messages :is(img, b)").count()
    )

    page.click("#burst")
    expect(page.locator(".usage").nth(2)).to_contain_text("256 out")
    expect(page.locator("#timeline .prefill").first).to_be_visible()
    expect(page.locator("#timeline .decode").first).to_be_visible()
    expect(page.locator("#tree .cached").nth(8)).to_be_visible()
    expect(page.locator("#pages-cached")).to_have_text(f"{agent.client.get_stats().pages_cached} cached")
    assert all(url.startswith(base) for url in fetched)


def test_watching_shows_counts_and_the_shape_of_the_tree(server, client):
    def view(after=0):
        return server.get(f"/watch?after={after}")[1]["view"]

    shared = random_tokens(48, seed=0)
    client.generate(shared, SamplingParams(max_tokens=1))
    wait_until(lambda: view()["tree"] == [{"depth": 0, "tokens": 48, "readers": 0}])
    assert view()["steps"] == []  # Nobody was watching then.
    client.generate(shared[:32] + random_tokens(33, seed=1), SamplingParams(max_tokens=2, ignore_eos=True))
    first, second = wait_until(lambda: len(steps := view()["steps"]) == 2 and steps)
    assert [row[1:] for step in (first, second) for row in step["rows"]] == [["prefill", 33], ["decode", 1]]
    assert [(branch["depth"], branch["tokens"]) for branch in view()["tree"]] == [(0, 32), (1, 32), (1, 16)]
    assert view(first["time"])["steps"] == [second] and server.get("/watch?after=x")[0] == 400


def test_the_page_is_one_document_that_may_load_nothing_else(server):
    response = server.send("GET", "/").getresponse()
    assert response.status == 200 and "default-src 'none'" in response.getheader("Content-Security-Policy")
    assert b"drawTimeline" in response.read()


def test_the_page_draws_the_load_of_each_expert(server, page):
    def with_experts(route):
        watched = route.fetch().json()
        watched["stats"]["expert_load"] = [3, 0, 6]
        route.fulfill(json=watched)

    page.route("**/watch?*", with_experts)
    page.goto(f"http://127.0.0.1:{server.port}/")
    expect(page.get_by_title("expert 2: 6 tokens")).to_be_visible()
    heights = page.locator("#experts i").evaluate_all("bars => bars.map((bar) => bar.style.height)")
    assert heights == ["50%", "0%", "100%"]
    page.unroute_all(behavior="wait")


def test_without_the_key_the_page_is_a_401_that_asks_for_it(agent, monkeypatch):
    monkeypatch.setattr(agent, "headers", {})
    response = agent.send("GET", "/").getresponse()
    assert response.status == 401 and b'id="key-form"' in response.read()
