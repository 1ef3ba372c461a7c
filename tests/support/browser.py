"""The web page in headless Chromium, used as a person would use it."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
ENDLESS_LINES = {"regex": r"(hello world [0-9]\n\n){9000}"}


@contextmanager
def launched_browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


class Tab:
    """`script` is added to each chat request, so that a regex can make the random model say what a test needs."""

    def __init__(self, page):
        self.page, self.script, self.sent, self.fetched, self.errors = page, {}, [], [], []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and self.errors.append(line.text))
        page.on("request", lambda request: self.fetched.append(request.url))
        page.route("**/v1/chat/completions", self._scripted)

    def _scripted(self, route):
        self.sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.sent[-1] | self.script))

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def open(self, server, state="ready"):
        self.page.goto(f"http://127.0.0.1:{server.port}/")
        expect(self["#state"]).to_contain_text(state)
        return self

    def ask(self, question, script=None):
        self.script = self.script if script is None else script
        self["#question"].fill(question)
        self["#question"].press("Enter")

    def chat(self, question, answer, **more):
        """Ask, and wait for this whole answer."""
        answered = self[".usage"].count()
        self.ask(question, {"regex": re.escape(answer), **more})
        expect(self[".usage"]).to_have_count(answered + 1)
        expect(self["#send"]).to_be_enabled()

    def press(self, name):
        self.page.get_by_role("button", name=name).last.click()

    @property
    def last_sent(self):
        return [message["content"] for message in self.sent[-1]["messages"]]


@contextmanager
def opened_tab(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], has_touch=True) as context:
        tab = Tab(context.new_page())
        yield tab
        tab.page.unroute_all(behavior="ignoreErrors")
        assert not tab.errors and all(url.startswith("http://127.0.0.1:") for url in tab.fetched)
