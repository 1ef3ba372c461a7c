"""What the web page is served and what it is told, without a browser."""

from support.oracle import random_tokens
from support.servers import wait_until
from vsgl import SamplingParams


def test_watching_shows_counts_and_the_shape_of_the_tree(server, client):
    def view(after=0):
        return server.get(f"/watch?after={after}")[1]["view"]

    shared = random_tokens(48, seed=0)
    client.generate(shared, SamplingParams(max_tokens=1))
    wait_until(lambda: view()["tree"] == [{"start": 0, "tokens": 48, "readers": 0, "states": []}])
    assert view()["pages"] == {"used": 0, "cached": 3, "free": 25_000 - 3}
    since = max([step["time"] for step in view()["steps"]], default=0)
    client.generate(shared[:32] + random_tokens(33, seed=1), SamplingParams(max_tokens=2, ignore_eos=True))
    first, second = wait_until(lambda: len(steps := view(since)["steps"]) == 2 and steps)
    rows = [(row["kind"], row["tokens"]) for step in (first, second) for row in step["rows"]]
    assert rows == [("prefill", 33), ("decode", 1)]
    assert [(branch["start"], branch["tokens"]) for branch in view()["tree"]] == [(0, 32), (32, 32), (32, 16)]
    assert view(first["time"])["steps"] == [second] and server.get("/watch?after=x")[0] == 400


def test_the_page_is_one_document_that_may_load_nothing_else(server):
    response = server.send("GET", "/").getresponse()
    assert response.status == 200 and "default-src 'none'" in response.getheader("Content-Security-Policy")
    assert b"drawTimeline" in response.read()


def test_without_the_key_the_page_is_a_401_that_asks_for_it(agent, monkeypatch):
    monkeypatch.setattr(agent, "headers", {})
    response = agent.send("GET", "/").getresponse()
    assert response.status == 401 and b'id="key-form"' in response.read()


def test_only_a_missing_key_gets_the_page_in_place_of_an_error(server):
    status, body = server.call("POST", "/", {})
    assert status == 405 and "POST /" in body["error"]["message"]
