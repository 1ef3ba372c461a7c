import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from vsgl import Client, EngineError, EngineUnavailableError
from vsgl.client import connection
from vsgl.launcher.addresses import claim_endpoint
from vsgl.launcher.keeper import Keeper
from vsgl.runtime import endpoint_lock


@pytest.fixture(params=["ipc", "tcp"])
def endpoint(request, tmp_path, unused_port):
    return f"ipc://{tmp_path}/s" if request.param == "ipc" else f"tcp://127.0.0.1:{unused_port}"


def test_launchers_that_come_and_go_never_hold_one_endpoint_together(endpoint, monkeypatch):
    monkeypatch.setattr(endpoint_lock, "WAIT_SECONDS", 0)
    holders, seen = set(), set()

    def race(_):
        for _ in range(100):
            with suppress(EngineError), ExitStack() as resources:
                claim_endpoint(endpoint, None, resources, Keeper(resources))
                holders.add(threading.get_ident())
                time.sleep(0.001)
                seen.add(len(holders))
                holders.remove(threading.get_ident())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(4)))
    assert seen == {1}


def test_a_client_says_loading_only_while_a_launcher_holds_the_endpoint(endpoint, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0)
    with Client(endpoint) as client:
        with ExitStack() as resources:
            claim_endpoint(endpoint, None, resources, Keeper(resources))
            with pytest.raises(EngineUnavailableError, match="is loading or restarting"):
                client.get_stats()
        with pytest.raises(EngineUnavailableError, match="start one with vsgl-launch"):
            client.get_stats()
