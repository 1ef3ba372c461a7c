"""The web page in a headless browser, used as a person would use it."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSERS = {"chromium": ["chromium"], "firefox": ["firefox-esr", "firefox"]}
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Firefox does not show Playwright a request's body, so the page's `fetch` hands it over.
SCRIPTED_FETCH = """{
    const usual = fetch;
    window.fetch = async (path, options) =>
        usual(path, path.endsWith("completions") ? { ...options, body: await scripted(options.body) } : options);
}"""
ENDLESS_LINES = {"regex": r"(hello world [0-9]\n\n){9000}"}


@contextmanager
def launched_browser(name="chromium"):
    if not (program := next(filter(None, map(shutil.which, BROWSERS[name])), None)):
        pytest.skip(f"needs {name}")
    # Playwright drives an unpatched Firefox through WebDriver BiDi, which is what this channel means.
    options = {"args": QUIET} if name == "chromium" else {"channel": "moz-firefox"}
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield getattr(playwright, name).launch(executable_path=program, **options)


class Tab:
    """`script` is added to each chat request, so that a regex can make the random model say what a test needs."""

    def __init__(self, page):
        self.page, self.script, self.sent, self.fetched, self.errors = page, {}, [], [], []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and self.errors.append(line.text))
        page.on("request", lambda request: self.fetched.append(request.url))
        page.on("filechooser", lambda _: None)  # A listener that is added just before the click may come too late.
        page.expose_function("scripted", self._scripted)
        page.add_init_script(SCRIPTED_FETCH)

    def _scripted(self, text):
        body = json.loads(text)
        if "prompt" in body:
            self.burst = body
            return text
        self.sent.append(body)
        return json.dumps(body | self.script)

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

    def catch_up(self):
        """Wait until the view shows all that has happened so far. A poll begins only once the last one is drawn."""
        for _ in range(2):
            self.page.wait_for_event("request", lambda request: "/watch?" in request.url)

    def press(self, name):
        self.page.get_by_role("button", name=name).last.click()

    def touch(self, selector):
        """Playwright's taps do not reach Firefox, so there this is a click."""
        target = self[selector].first
        (target.tap if self.page.context.browser.browser_type.name == "chromium" else target.click)()

    def copied_by(self, button):
        """Press a button, and return what can then be pasted."""
        button.click()
        expect(button).to_have_class("copied")
        self["#question"].fill("")
        self["#question"].press("ControlOrMeta+v")
        return self["#question"].input_value()

    @property
    def last_sent(self):
        return [message["content"] for message in self.sent[-1]["messages"]]


@contextmanager
def opened_tab(browser):
    with browser.new_context(has_touch=True) as context:
        tab = Tab(context.new_page())
        yield tab
        tab.page.unroute_all(behavior="ignoreErrors")
        assert not tab.errors and all(url.startswith("http://127.0.0.1:") for url in tab.fetched)
