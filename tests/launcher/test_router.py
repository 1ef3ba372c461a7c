"""The router's threads and errors, with engines that load when a test says so."""

import asyncio
import queue
import threading
from dataclasses import replace

import pytest

from support.servers import wait_until
from vsgl import EngineState, EngineUnavailableError, InvalidRequestError, ModelLoadError, QueueFullError
from vsgl.checkpoint.stores.stored import StoredModel
from vsgl.launcher.serve import router as routing
from vsgl.launcher.serve.catalog import Catalog
from vsgl.protocol.errors import ModelNotFoundError
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig


class PretendServer:
    def __init__(self, config):
        self.config = config
        self.client = object()
        self.supervisor = None
        self.status = SupervisorStatus(EngineState.UNINITIALIZED, 0)
        self.outcome = queue.SimpleQueue()
        self.stopped = threading.Event()

    def start(self):
        if error := self.outcome.get():
            raise error
        self.supervisor = object()
        self.status = replace(self.status, state=EngineState.READY)

    def cancel(self):
        threading.Timer(0.05, self.outcome.put, [EngineUnavailableError("cancelled")]).start()

    def stop(self, timeout=30):
        self.stopped.set()


@pytest.fixture
def servers(monkeypatch):
    made = []
    monkeypatch.setattr(routing, "Server", lambda config: made.append(PretendServer(config)) or made[-1])
    return made


@pytest.fixture
def make_router(tiny, servers):
    def make(names="ab", limit=1e12, **flags):
        return routing.Router(Catalog([f"{name}={tiny}" for name in names], flags, {}), EngineConfig(), 300, limit)

    return make


def find(router, name):
    return asyncio.run(router.find(name))


def test_a_load_that_fails_is_told_to_all_who_wait_and_is_tried_again_later(make_router, servers, monkeypatch):
    router = make_router()
    other = router.lease(find(router, "b"))
    for failure, pause in [(ModelLoadError("a tensor is missing"), 0), (KeyError("a bug"), 1000)]:
        monkeypatch.setattr(routing, "RETRY_SECONDS", pause)
        leases = [router.lease(find(router, "a")) for _ in range(3)]
        leases[0].client.cancel()
        servers[-1].outcome.put(failure)
        for lease in leases[1:]:
            assert str(lease.client.exception(30)) == f"a could not be loaded: {failure}"
            lease.release()
    with pytest.raises(EngineUnavailableError, match=r"a bug.*tried again in"):
        router.lease(find(router, "a"))
    servers[0].outcome.put(None)
    assert other.client.result(30) is servers[0].client
    assert len(servers) == 3


def test_an_engine_whose_supervisor_has_given_up_is_replaced_by_the_next_request(make_router, servers):
    router = make_router()
    lease = router.lease(find(router, "a"))
    assert router.running() == []
    servers[0].outcome.put(None)
    lease.client.result(30)
    lease.release()
    servers[0].status = replace(servers[0].status, state=EngineState.ERROR)
    lease = router.lease(find(router, "a"))
    wait_until(lambda: len(servers) == 2)
    servers[1].outcome.put(None)
    assert lease.client.result(30) is servers[1].client
    assert servers[0].stopped.is_set()


def test_only_so_many_requests_wait_for_a_model(make_router):
    router = make_router(max_concurrent=1, max_queue_size=1)
    leases = [router.lease(find(router, name)) for name in "aab"]
    with pytest.raises(QueueFullError, match="waiting for a to load"):
        router.lease(find(router, "a"))
    leases[0].release()
    assert not router.lease(find(router, "a")).client.done()
    router.close()


def test_a_model_that_is_too_large_says_what_it_needs(make_router, servers):
    router = make_router(limit=0.2e9)
    error = router.lease(find(router, "a")).client.exception(30)
    assert "a needs at least 0.7 GB of memory, but 0.2 GB is all that there is" in str(error)
    assert servers == []


def test_closing_answers_those_who_wait_and_ends_engines_that_are_loading(make_router, servers):
    router = make_router()
    ready = router.lease(find(router, "a"))
    servers[0].outcome.put(None)
    ready.client.result(30)
    waiting = router.lease(find(router, "b"))
    router.close()
    assert isinstance(waiting.client.exception(0), EngineUnavailableError)
    assert servers[0].stopped.is_set()
    assert [one.offer.name for one in router.running()] == ["a"]
    with pytest.raises(EngineUnavailableError, match="shutting down"):
        router.lease(find(router, "a"))


def test_unloading_waits_for_the_requests_and_loads_nothing(make_router, servers):
    router = make_router()
    router.unload(find(router, "b"))
    lease = router.lease(find(router, "a"))
    (server,) = servers
    server.outcome.put(None)
    lease.client.result(30)
    router.unload(find(router, "a"))
    assert not server.stopped.is_set()
    lease.release()
    assert server.stopped.wait(30)


def test_a_request_may_leave_the_name_out_only_if_there_is_no_choice(make_router, monkeypatch, tiny):
    assert find(make_router("a"), None).name == "a"
    monkeypatch.setattr("vsgl.launcher.serve.catalog.find_stored_models", lambda: [StoredModel("only", "Ollama", tiny)])
    assert find(make_router(""), None).name == "only"
    with pytest.raises(ModelNotFoundError, match=r"model 'b' not found; this server offers a$"):
        find(make_router("a"), "b")
    with pytest.raises(InvalidRequestError, match=r"names no model; this server offers a, b$"):
        find(make_router(), "")
    with pytest.raises(InvalidRequestError, match=r"must be a name, got \['a'\]"):
        find(make_router(), ["a"])
    with pytest.raises(ModelNotFoundError, match=r"48, 49, and more$"):
        find(make_router(range(60)), "b")
