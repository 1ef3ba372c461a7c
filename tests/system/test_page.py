"""The web page in a browser, against real servers."""

import base64
import io
import os
import re
import signal
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browser import BROWSERS, ENDLESS_LINES, launched_browser, opened_tab
from support.checkpoints import THINK
from support.diffusion import write_diffusion
from support.oracle import random_tokens
from support.servers import ENDLESS, KEY, Launched, free_ports, wait_until
from support.vision import image_part, picture, saved
from vsgl import SamplingParams

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
CODE = "if a < b:\n\tprint('**no**')"
TERMS = ("A token is", "A draft is", "Only whole pages")
MARKDOWN = {
    f"Run:\n```python\n{CODE}\n```": '<p>Run:</p><figure><figcaption><span>python</span><button data-action="copyCode">'
    "Copy</button></figcaption><pre><code>if a &lt; b:\n\tprint('**no**')</code></pre></figure>",
    "3. **a** *b*\n   - `c*d*`\n\n4. e": '<ol><li value="3"><p><strong>a</strong> <em>b</em></p><ul><li><p><code>'
    'c*d*</code></p></li></ul></li><li value="4"><p>e</p></li></ol>',
    "**注意：**好 **/etc/hosts** ***a*** (*b*) a\\_b": "<p><strong>注意：</strong>好 <strong>/etc/hosts</strong> "  # noqa: RUF001
    "<em><strong>a</strong></em> (<em>b</em>) a_b</p>",
    "## T\n> q\n\n---\n2 * 3 * 4 a_b_c \\*": "<h4>T</h4><blockquote><p>q</p></blockquote><hr><p>2 * 3 * 4 a_b_c *</p>",
    "a|b\n-|-\n1|~~2~~": "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>1</td><td><s>2</s></td></tr></tbody></table>",
    f"{MARKUP} [a](javascript:b) ![c](http://d/e)": "<p>&lt;img src=x onerror=alert(1)&gt; [a](javascript:b) "
    '<a href="http://d/e" target="_blank" rel="noreferrer">c</a></p>',
}


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    with launched_browser(request.param) as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with opened_tab(browser) as tab:
        yield tab


@pytest.fixture
def chat(server, tab):
    return tab.open(server)


def enter_key(tab, key):
    tab["#key"].fill(key)
    tab["#key"].press("Enter")


def open_without_thinking(agent, tab):
    enter_key(tab.open(agent, "locked"), KEY)
    expect(tab["#state"]).to_have_text("ready")
    tab["#settings-toggle"].click()
    tab["#thinking"].uncheck()


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def server_down(tab):
    tab.page.route("**/*", lambda route: route.abort("connectionrefused"))
    yield
    tab.page.unroute("**/*")


def offers(tab):
    return tab[".note button"].all_inner_texts()


def legend(tab):
    return tab["#legend li:visible b"].all_inner_texts()


def test_markdown_becomes_elements_and_markup_stays_text(chat):
    for text, html in MARKDOWN.items():
        chat.chat(MARKUP, text)
        assert chat[".answer"].last.inner_html() == html
    assert chat[".question"].first.inner_text() == MARKUP and not chat["img"].count()
    assert chat.last_sent[1::2] == list(MARKDOWN)[:-1]
    assert chat.copied_by(chat["figcaption button"]) == CODE
    assert chat.copied_by(chat["footer button"].nth(1)) == list(MARKDOWN)[1]
    chat.page.evaluate("delete Navigator.prototype.clipboard")  # A page that comes without TLS has none.
    assert chat.copied_by(chat["footer button"].first) == next(iter(MARKDOWN))


def test_code_and_formulas_outside_a_fence_keep_every_character(chat):
    paragraphs = [
        "def __init__(self, *args, **kwargs):\n    if __name__:\n        pass",
        "f(x)**2 + g(x)**2 = (a+b)*(c+d)*(e+f)",
        r"$\hat{x}_i + \hat{y}_{j} = x^* + y^*$",
        "Clear /var/*/cache and /tmp/*/x, *.py and src/*, or **/*.js and lib/**",
        r"C:\Users\me\.ssh, C:\logs\*.txt, \\host\share\_old and \(a\.b\)",
        'COUNT(*), SUM(*), "*" or "*", &amp; <http://a> \\\nand',
        "[1]: http://a/b",
        "handlers[0]()",
        "def f(**kw): return x**2  # -*- coding -*-",
        "a|b\n-|-\nor|`||`",
        "a\n    ```py\n    x\n    ```",
        "a|b\n-|-\n1|2|3",
        ">" * 150 + " deep",
    ]
    chat.chat("hello", "\n\n".join(paragraphs))
    assert chat[".answer > p"].all_text_contents() == paragraphs


def test_code_stays_whole_however_its_fence_is_indented(chat):
    codes = [
        "def f():\n    pass",
        "ls",
        "'\n    ```\n'",
        "a|b",
        "A\n```sh\nls\n```\nB\n```\ncd\n```\nC",
        ">>> 1 + 1\n2",
        "open",
    ]
    blocks = [
        f"1. Do:\n   ```\n{codes[0]}\n   ```\n2. ```\n   ls\n   ```\n3. Done",
        f"```\n{codes[2]}\n```",
        "a|b\n-|-\n`a\\|b`|c",
        f"```markdown\n{codes[4]}\n```",
        "- >>> 1 + 1\n  2\n- and",
        "```\nopen",
    ]
    chat.chat("hello", "\n\n".join(blocks))
    assert chat[".answer code"].all_text_contents() == codes and chat[".answer > ol > li"].count() == 3


def test_lists_nest_by_any_indent_and_have_room_for_their_numbers(chat):
    chat.chat("hello", "100. a\n  - b\n    - c\n\nor\n- d\n\t- e\n\t\t- f")
    assert chat[".answer li li li"].all_text_contents() == ["c", "f"]
    item = chat[".answer ol > li"]
    marker_width = item.evaluate("item => parseFloat(getComputedStyle(item, '::marker').width)")
    assert item.bounding_box()["x"] - marker_width >= chat["#messages"].bounding_box()["x"]
    chat.chat("count down", "3. c\n2. b\n1. a")
    assert chat[".answer"].last.locator("li").evaluate_all("items => items.map(item => item.value)") == [3, 2, 1]


def test_the_conversation_follows_an_answer_only_while_the_reader_is_at_its_end(chat):
    def grow():
        expect(chat[".answer p"].nth(chat[".answer p"].count() + 40)).to_be_attached()
        return chat["#messages"].evaluate("box => [box.scrollTop, box.scrollHeight - box.clientHeight]")

    chat.ask("hello", ENDLESS_LINES)
    top, end = grow()
    assert top == end > 0
    chat["#messages"].evaluate("box => box.scrollTop = 50")
    assert grow()[0] == 50
    chat["#messages"].evaluate("box => box.scrollTop = box.scrollHeight")
    top, end = grow()
    assert top == end


def test_a_double_click_sends_once_and_a_stopped_answer_is_marked_and_sent_as_shown(chat):
    chat.script = ENDLESS_LINES
    chat["#question"].fill("hello")
    chat["#send"].dblclick()
    expect(chat[".answer p"].nth(20)).to_be_attached()
    assert len(chat.sent) == chat["article"].count() == 1 and chat["#stop"].is_enabled()
    chat["#stop"].click()
    expect(chat[".note"]).to_contain_text("Stopped. The model will see the answer as it is here.")
    shown = chat[".answer"].inner_text()
    chat.chat("more", "yes")
    assert [text.strip() for text in chat.last_sent] == ["hello", shown, "more"]


def test_a_failed_turn_keeps_its_text_and_is_retried_or_replaced(chat):
    chat.ask("first", {"regex": "("})
    expect(chat[".note.error"]).to_contain_text(re.compile("Failed: regex .* Your next message replaces this one."))
    expect(chat["#question"]).to_have_value("first")
    chat.script = {"regex": "yes"}
    chat.press("Retry")
    expect(chat[".usage"]).to_have_count(1)
    expect(chat["#question"]).to_have_value("")
    expect(chat["#question"]).to_be_focused()
    chat.ask("second", {"regex": "("})
    expect(chat[".note.error"]).to_be_visible()
    chat.chat("third", "no")
    assert chat[".question, .answer"].all_inner_texts() == [*chat.last_sent, "no"] == ["first", "yes", "third", "no"]


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(chat):
    chat["#settings-toggle"].click()
    chat["#system"].fill("Be brief.")
    chat["#temperature"].fill("0.25")
    chat.chat("first", "**yes**")
    chat.ask("second", ENDLESS_LINES)
    expect(chat[".answer"].last).to_contain_text("hello world")
    chat["#question"].fill("third")
    chat.page.reload()
    expect(chat["article"].last).to_contain_text(re.compile("second.*hello world.*Stopped", re.S))
    expect(chat["#question"]).to_have_value("third")
    expect(chat["#system-shown"]).to_have_text("System: Be brief.")
    chat.chat("third", "no")
    assert chat.last_sent[:4] == ["Be brief.", "first", "**yes**", "second"] and chat.sent[-1]["temperature"] == 0.25
    chat.press("New chat")
    chat.page.reload()
    expect(chat["#welcome"]).to_be_visible()


def test_a_long_prompt_shows_how_far_it_has_been_read(chat):
    chat.ask("~" * 95_000)
    expect(chat[".note"]).to_contain_text(re.compile(r"Reading the prompt: [\d,]+ of 95,0\d\d tokens"))
    chat["#stop"].click()
    expect(chat["#question"]).to_have_value("~" * 95_000)


def test_a_wrong_key_is_refused_beside_the_field_and_can_be_tried_again(agent, tab):
    tab.open(agent, "locked")
    expect(tab["#key"]).to_be_focused()
    enter_key(tab, "wrong")
    expect(tab["#key-refusal"]).to_contain_text("refused this key. Check it")
    enter_key(tab, f"“{KEY}”")
    expect(tab["#key-refusal"]).to_contain_text("without the quotation marks")
    tab.page.reload()
    enter_key(tab, f" {KEY} ")
    expect(tab["#processes"]).to_contain_text(f"worker 0, pid {agent.child('worker-0')}: idle")
    expect(tab["#key"]).to_be_hidden()
    expect(tab["#question"]).to_be_focused()
    tab.open(agent)


def test_a_thought_is_folded_and_the_end_of_the_context_has_a_way_out(agent, tab):
    enter_key(tab.open(agent, "locked"), KEY)
    expect(tab["#state"]).to_have_text("ready")
    tab.chat("~" * 4900, "<think>hm</think>yes", logit_bias={THINK: -100})
    expect(tab[".thought p"]).to_be_hidden()
    tab[".thought summary"].click()
    tab["#settings-toggle"].click()
    tab["#thinking"].uncheck()
    tab.ask("more", {"regex": "Z{200}"})
    expect(tab[".note"].last).to_contain_text("the chat has filled the context of 5,000 tokens")
    expect(tab[".thought p"]).to_be_visible()
    assert tab[".thought p"].inner_text() == "hm" and [sent["enable_thinking"] for sent in tab.sent] == [True, False]
    tab.ask("again")
    expect(tab[".note.error"]).to_contain_text("The earlier turns leave no room")
    with server_down(tab):
        tab.press("Forget the older half")
        expect(tab[".note"].last).to_contain_text("connection to the server was lost")
    assert tab["article"].count() == 3
    tab.press("Retry")
    tab.press("Forget the older half")
    expect(tab[".answer"].last).to_have_text("Z" * 200)
    assert tab[".question"].all_inner_texts() == tab.last_sent[::2] == ["more", "again"]


def test_a_retry_keeps_the_answer_until_a_new_one_has_begun(agent, tab):
    open_without_thinking(agent, tab)
    tab.chat("hello", "Z" * 20, max_tokens=3)
    with server_down(tab):
        tab.press("Retry")
        expect(tab[".note"]).to_contain_text("connection to the server was lost. The model will see the answer as")
    tab["#thinking"].check()
    tab.script = {"regex": "<think>Y{20}", "logit_bias": {THINK: -100}, "max_tokens": 12}
    tab.press("Retry")
    expect(tab[".note"]).to_contain_text("no new answer")
    tab.page.reload()
    expect(tab[".answer"]).to_have_text("ZZZ")
    expect(tab["#question"]).to_have_value("")
    tab.script = {"regex": "yes", "logit_bias": {THINK: -100}}
    tab.press("Retry")
    expect(tab[".answer"]).to_have_text("yes")
    assert tab.last_sent == ["hello"]


@pytest.mark.parametrize(
    ("system", "message", "words", "offered"),
    [
        (0, 6000, r"This message is too long by itself: the prompt has 6,0\d\d tokens", ["the message"]),
        (0, 200_000, "This message is too long by itself: the context holds 5,000", ["the message"]),
        (6000, 1, "The system prompt is too long by itself", ["the system prompt"]),
        (3000, 3000, "are too long together", ["the message", "the system prompt"]),
    ],
)
def test_the_part_that_is_too_long_is_named_and_the_chat_is_kept(agent, tab, system, message, words, offered):
    open_without_thinking(agent, tab)
    tab.chat("first", "yes")
    tab["#system"].fill("~" * system)
    tab.ask("~" * message)
    expect(tab[".note.error"]).to_contain_text(re.compile(words))
    assert offers(tab) == [f"Shorten {part}" for part in offered]
    tab.press("Shorten")
    expect(tab["#system" if system else "#question"]).to_be_focused()
    expect(tab["#question"]).to_have_value("~" * message)
    tab["#system"].fill("")
    tab.chat("short", "no")
    assert tab.last_sent == ["first", "yes", "short"]


def test_more_than_half_is_forgotten_where_half_would_not_help(agent, tab):
    open_without_thinking(agent, tab)
    for question in ("one", "two", "~" * 3000, "four"):
        tab.chat(question, "yes")
    tab.ask("~" * 3000)
    tab.press("Forget the oldest 3 turns")
    expect(tab["article"]).to_have_count(2)
    assert tab.last_sent == ["four", "yes", "~" * 3000]


def test_a_question_with_no_answer_returns_ahead_of_a_draft(chat):
    chat.ask("~" * 95_000)
    chat["#question"].fill("draft")
    chat["#stop"].click()
    expect(chat["#question"]).to_have_value("~" * 95_000 + "\n\ndraft")
    chat.press("Retry")
    expect(chat["#question"]).to_have_value("draft")
    chat.page.reload()
    expect(chat["#question"]).to_have_value("~" * 95_000 + "\n\ndraft")


def test_a_new_chat_can_be_undone(chat):
    expect(chat["#bring-back"]).to_be_hidden()
    chat.chat("first", "yes")
    chat["#clear"].dblclick()
    chat.press("Bring back the last chat")
    chat.chat("second", "no")
    assert chat.last_sent == ["first", "yes", "second"] and chat["#bring-back"].is_hidden()


def test_the_browser_asks_before_it_leaves_a_chat_that_it_could_not_store(chat):
    chat.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('the quota is used up'); }; }")
    chat.chat("first", "yes")
    with chat.page.expect_event("dialog") as asked:
        chat.page.evaluate("setTimeout(() => location.reload())")
    asked.value.dismiss()
    assert asked.value.type == "beforeunload" and chat[".answer"].inner_text() == "yes"


def test_a_burst_shows_its_prompts_and_what_the_cache_saved_apart_from_the_chat(chat, client):
    expect(chat["#question"]).to_be_focused()
    for word in ("A step is", "Prefill reads", "Decode writes", "A page holds", "A prefix is", *TERMS):
        expect(chat.page.get_by_text(word)).to_be_visible()
    assert (
        legend(chat) == ["Prefill", "Decode", "Verify"] and chat["#moe, #state-key"].filter(visible=True).count() == 0
    )
    with chat.page.expect_response("**/v1/completions") as response:
        chat["#burst"].click()
        chat.chat("hello", "yes")
    chat["#burst-report summary"].click()
    usage, prefix = response.value.json()["usage"], chat[".shared"].inner_text().partition(": ")[2]
    prompts = [f"{prefix}\n{ending}" for ending in chat[".endings span"].all_inner_texts()]
    assert prompts == chat.burst["prompt"] and len(prompts) == 8
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached >= 7 * (len(client.tokenize(prefix)) - 16)
    expect(chat[".outcome"]).to_contain_text(re.compile(f"The cache saved {cached:,} of .* and wrote 256"))
    assert chat["#messages .usage"].count() == 1 and "256" not in chat["#messages"].inner_text()
    expect(chat[".meter"].last).to_contain_text(f"{client.get_stats().pages_cached} pages kept for later")
    bar, track = (chat[selector].bounding_box()["width"] for selector in (".meter i.cached", ".meter div:has(.cached)"))
    assert bar >= track / 4


def send_a_burst(chat):
    """Returns the line of its last request. The timeline must show the request before it already."""
    last = max(int(label[1:]) for label in chat[".lane > span"].all_text_contents())
    chat["#burst"].click()
    expect(chat[".outcome"]).to_contain_text("The cache saved")
    return chat[f".lane:has(span:text-is('#{last + 8}'))"]


def see_a_short_prefill(chat, client, tokens):
    client.generate(random_tokens(tokens, seed=0), SamplingParams(max_tokens=1))
    expect(chat["#step-text"]).to_contain_text(f"prefill of {tokens} tokens")


def test_a_second_burst_is_in_sight_beside_the_tree_and_its_report_can_be_closed(chat, client):
    chat.page.set_viewport_size({"width": 1366, "height": 768})
    see_a_short_prefill(chat, client, 9)
    for _ in range(2):
        expect(send_a_burst(chat)).to_be_in_viewport()
        expect(chat[".branch"].first).to_be_in_viewport()
        chat.press("Close")
        expect(chat["#burst-report"]).to_contain_text("A burst is")


def test_the_first_press_moves_the_slider_by_a_step_whose_sentence_fits_a_phone(chat, client):
    chat.page.set_viewport_size({"width": 320, "height": 700})
    for tokens in (10, 11):
        see_a_short_prefill(chat, client, tokens)
    chat["#step"].press("ArrowLeft")
    expect(chat["#step-text"]).to_contain_text("prefill of 10 tokens")
    send_a_burst(chat).locator("i").first.click()
    assert chat["#step-text"].evaluate("text => text.scrollHeight <= text.clientHeight")


def test_the_view_stays_still_while_its_figures_change(chat):
    button_tops = """texts => texts.map(text => {
        for (const figure of document.querySelectorAll("#figures b")) figure.textContent = text;
        return document.getElementById("burst").offsetTop;
    })"""
    for width in range(400, 1600, 200):
        chat.page.set_viewport_size({"width": width, "height": 800})
        idle, busy = chat.page.evaluate(button_tops, ["0", "256"])
        assert idle == busy


def test_the_tree_shows_running_requests_first_at_their_size_and_within_its_height(chat, client):
    shared = random_tokens(96, seed=0)
    streams = [client.stream(shared + random_tokens(20, seed=seed + 1), ENDLESS) for seed in range(8)]
    for stream in streams:
        next(stream)
    for seed in range(40):
        client.generate(random_tokens(40, seed=seed + 10), SamplingParams(max_tokens=1))
    expect(chat[".branch"]).to_have_count(24)
    expect(chat[".branch"].first).to_have_text("96 tokens, read by 8")
    expect(chat[".branch .used"]).to_have_count(9)
    expect(chat[".meter"].first).to_contain_text(re.compile(r"^[1-9][\d,]* pages in use"))
    assert chat["#tree"].bounding_box()["height"] <= 200
    for stream in streams:
        stream.close()


def test_the_timeline_shows_drafts_and_is_read_by_keyboard_or_touch(chat):
    chat.chat("hello world the fox " * 30, "hello world the fox " * 12, temperature=0)
    chat.catch_up()  # Until then the first bar may still slide out of the timeline.
    chat.touch("#timeline .verify")
    expect(chat["#step-text"]).to_contain_text(re.compile(r"verify of \d drafts?, \d accepted and \d rejected"))
    accepted, rejected = map(int, re.search(r"(\d) accepted and (\d)", chat["#step-text"].inner_text()).groups())
    share = chat["#timeline .verify"].first.evaluate("bar => parseFloat(bar.style.getPropertyValue('--accepted'))")
    assert share == pytest.approx(100 * accepted / (accepted + rejected), abs=0.51)
    fills = chat["#legend .key"].evaluate_all(
        "keys => keys.map(key => getComputedStyle(key, '::before').backgroundImage)"
    )
    assert fills[0] == "none" and "repeating" in fills[1]
    chat.ask("~" * 40, {"max_tokens": 1})
    expect(chat[".note"].last).to_contain_text("Cut off at the model's limit of 1 token.")
    chat["#step"].press("End")
    expect(chat["#step-text"]).to_contain_text("prefill of")


def test_the_page_says_what_has_happened_to_its_server_and_reconnects(tiny_long, tab):
    def expect_state(state, words):
        expect(tab["#state"]).to_contain_text(state)
        expect(tab[".note"].last).to_contain_text(words)
        expect(tab["#view"]).to_have_class("stale")
        assert "busy" not in tab["#processes"].inner_text() and tab["#running"].inner_text() == "–"  # noqa: RUF001

    def expect_the_answer_to_go_on():
        expect(tab["#processes"]).to_contain_text("busy")
        expect(tab[".answer p"].nth(tab[".answer p"].count() + 5)).to_be_attached()

    flags = ["--port", free_ports(1), "--backend", "torch", "--threads", 1]
    with Launched(tiny_long, *flags) as server:
        tab.open(server.ready()).ask("hello", ENDLESS_LINES)
        expect_the_answer_to_go_on()
        # With the fork server, a restart could fall between two of the page's polls.
        for victim in filter(None, [server.child("fork-server"), server.child("worker-0")]):
            os.kill(victim, signal.SIGKILL)
        expect_state("recovering", "recovering")
        expect_the_answer_to_go_on()
        with stopped(server.process.pid):
            expect_state("not responding", "not responding")
        expect(tab["#state"]).to_contain_text("ready")
        os.kill(server.child("tokenizer"), signal.SIGKILL)
        expect(tab["#trouble"]).to_contain_text("running answers have failed")
        expect(tab[".note"]).to_contain_text("Failed: lost the connection to the engine, which has stopped or is")
        expect(tab["#state"]).to_contain_text("ready")
        tab["#burst"].click()
        expect(tab[".outcome"]).to_contain_text("The cache saved")
        tab.press("Retry")
        expect_the_answer_to_go_on()
        server.process.kill()
        expect_state("stopped", "Failed: ")
        expect(tab[".outcome"]).to_have_count(0)
    with Launched(tiny_long, *flags) as server:
        expect(tab["#state"]).to_have_text("loading")
        expect(tab["#state"]).to_have_text("ready")
        tab.script = {"regex": "yes"}
        tab.press("Retry")
        expect(tab[".answer"]).to_have_text("yes")
        expect(tab["#view"]).not_to_have_class("stale")


def test_an_answer_keeps_its_line_of_steps_over_a_restart_which_is_marked(tiny_long, tab):
    with Launched(tiny_long, "--backend", "torch", "--threads", 1) as server:
        tab.open(server.ready()).ask("~" * 95_000)  # Its steps are so slow that the timeline keeps many seconds.
        expect(tab[".lane .prefill"]).to_be_visible()
        os.kill(server.child("worker-0"), signal.SIGKILL)
        expect(tab[".lane .restart"].first).to_be_visible()
        assert tab[".lane"].count() == 1 and "Restart" in legend(tab)
        tab["#stop"].click()


def test_the_page_chooses_a_model_and_only_a_message_loads_it(served, tab):
    assert served.complete(model="one", prompt="hello", max_tokens=1)[0] == 200
    served.call("POST", "/api/generate", {"model": "two", "keep_alive": 0})
    wait_until(lambda: "two" not in served.loaded())
    tab.open(served)["#models"].select_option("one")
    assert tab["#models option"].all_inner_texts() == [model.id for model in served.openai().models.list()]
    tab.chat("first", "yes")
    expect(tab["#timeline .lane"].first).to_be_visible()
    tab["#models"].select_option("two")
    expect(tab["#state"]).to_have_text("not loaded")
    assert not tab["#timeline .lane, .branch, .meter, #processes span"].count()
    tab.page.reload()
    expect(tab["#trouble"]).to_contain_text("It starts when you send a message")
    assert tab["#models"].input_value() == "two" and "two" not in served.loaded()
    tab.ask("second", {"regex": "no"})
    expect(tab["#state"]).to_have_text("loading")
    expect(tab[".answer"].last).to_have_text("no")
    expect(tab["#processes"]).to_contain_text(f"pid {served.loaded()['two']['processes'][0]['pid']}")
    assert [sent["model"] for sent in tab.sent] == ["one", "two"] and tab.last_sent == ["first", "yes", "second"]


def test_a_hybrid_moe_shows_its_snapshots_and_each_experts_worker_on_a_phone(tiny_hybrid_moe, tab):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    with Launched(tiny_hybrid_moe, "--ep", 2, "--backend", "torch") as server:
        tab.open(server.ready()).press("Send a burst")
        expect(tab[".outcome"]).to_contain_text("The cache saved")
        expect(tab["#tree .snapshot"].first).to_be_visible()
        expect(tab["#state-key"]).to_be_visible()
        expect(tab.page.get_by_text("An expert is")).to_be_visible()
        load = server.client.get_stats().expert_load
        for rank in (0, 1):
            cells = [f"expert {expert} {load[expert]:,}" for expert in range(rank, 8, 2)]
            expect(tab[f"#experts div:has(h3:text-is('Worker {rank}')) li"]).to_have_text(cells)
        assert legend(tab) == ["Prefill", "Decode"] and sum(load) > 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 390


def choose_file(tab, name, data, kind="image/png"):
    with tab.page.expect_file_chooser() as chooser:
        tab["#attach"].press("Enter")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def give_file(tab, event, name, data):
    script = """([event, name, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
        const given = Object.assign(new Event(event, { bubbles: true }), { clipboardData: data, dataTransfer: data });
        document.activeElement.dispatchEvent(given);
    }"""
    tab.page.evaluate(script, [event, name, list(data)])


def test_pictures_are_attached_removed_sent_and_kept_over_a_reload_on_a_phone(seeing, tab):
    pictures = [picture(40, 24, seed) for seed in range(3)]
    tab.page.set_viewport_size({"width": 390, "height": 800})
    choose_file(tab.open(seeing), MARKUP, saved(pictures[0]))
    expect(tab["#attached img"]).to_have_count(1)
    give_file(tab, "paste", "pasted.png", saved(pictures[1]))
    give_file(tab, "drop", "dropped.png", saved(pictures[2]))
    tab.page.get_by_role("button", name="Remove pasted.png").press("Enter")
    expect(tab["#question"]).to_be_focused()
    expect(tab.page.get_by_alt_text("dropped.png")).to_be_visible()
    tab.page.reload()
    expect(tab["#state"]).to_have_text("ready")
    tab.chat("hello", "yes")
    asked = [image_part(pictures[0]), image_part(pictures[2]), {"type": "text", "text": "hello"}]
    assert tab.last_sent == [asked] and not tab["#attached img"].count()
    tab.touch("#timeline .encode")
    expect(tab["#step-text"]).to_contain_text("encode of part of an image")
    assert "Encode" in legend(tab) and tab.page.evaluate("document.documentElement.scrollWidth") <= 390
    tab.page.reload()
    expect(tab["#state"]).to_have_text("ready")
    shown = tab["article img"].evaluate_all("images => images.map(image => [image.alt, image.naturalWidth])")
    assert shown == [[MARKUP, 40], ["dropped.png", 40]]
    give_file(tab, "paste", "alone.png", saved(pictures[1]))
    tab.chat("", "no")
    assert tab.last_sent == [asked, "yes", [image_part(pictures[1])]]


def test_a_large_photo_is_sent_upright_and_scaled_down(seeing, tab):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    choose_file(tab.open(seeing), "photo.jpg", saved(picture(4096, 512), "JPEG", exif=exif), "image/jpeg")
    tab.chat("hello", "yes")
    sent = base64.b64decode(tab.last_sent[0][0]["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(sent)).size == (256, 2048)


def test_a_picture_comes_back_after_a_lost_connection_but_not_after_a_refusal(chat):
    choose_file(chat, "notes.png", b"no image")
    expect(chat["#image-refusal"]).to_contain_text("notes.png is not an image")
    give_file(chat, "drop", "cat.png", saved(picture(40, 24)))
    with server_down(chat):
        chat.ask("hello")
        expect(chat[".note.error"]).to_contain_text("connection to the server was lost")
    assert chat["#attached img"].count() == 1 and chat["#image-refusal"].is_hidden()
    chat.press("Retry")
    expect(chat[".note.error"]).to_contain_text(re.compile("reads only text.*will not have its images"))
    chat.chat("hello", "yes")
    assert chat.last_sent == ["hello"] and not chat["img"].count()


def test_a_diffusion_model_shows_its_passes(tmp_path, tab):
    with Launched(write_diffusion("llada", tmp_path), "--backend", "torch") as server:
        tab.open(server.ready()).ask("hello", {"max_tokens": 8, "block_length": 8, "ignore_eos": True})
        expect(tab[".usage"]).to_contain_text("8 out; denoising passes: 8")
        expect(tab["#timeline .denoise"]).to_be_visible()
        expect(tab["#step-text"]).to_contain_text("denoise of")
        assert legend(tab) == ["Denoise"]
