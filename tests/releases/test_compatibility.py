"""What was released keeps working: its names, arguments, flags, routes and messages, its client and its examples."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from releases.surface import surface
from vsgl import SamplingParams

HERE = Path(__file__).parent
COMMITS = {"0.1.0": "36cf59e", "0.2.0": "70f2b84"}
OLD_CLIENT = """
import asyncio, dataclasses, json, sys, vsgl
assert vsgl.__file__.startswith(sys.argv[1])
params = vsgl.SamplingParams(max_tokens=5, seed=0, n=2, logprobs=1, ignore_eos=True)
with vsgl.Client(port=int(sys.argv[2])) as client:
    outputs = [client.generate("hello", params), asyncio.run(client.generate_async("hello", params))]
    outputs += client.generate_batch(["hello"], params, progress=False)
    outputs.append(client.chat([{"role": "user", "content": "hello"}], params))
    stream = client.stream("hello", vsgl.SamplingParams(ignore_eos=True), "endless")
    next(stream)
    client.abort("endless")
    assert list(stream)[-1].outputs[0].finish_reason == "abort"
    client.flush_cache()
    assert client.get_health().status == "healthy" and client.get_stats().pages_cached == 0
    (refusal,) = client.generate_batch([""], progress=False, return_exceptions=True)
    assert isinstance(refusal, vsgl.InvalidRequestError)
print(json.dumps([[[one.text, [entry.logprob for entry in one.logprobs]] for one in out.outputs] for out in outputs]))
"""


@pytest.fixture(scope="module", params=COMMITS)
def release(request, tmp_path_factory):
    """The released tree, from this repository's history."""
    archive = subprocess.run(["git", "-C", HERE.parents[1], "archive", COMMITS[request.param]], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history of release {request.param}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def test_every_released_name_argument_flag_route_and_message_is_still_there(server):
    current = surface(server.port, server.endpoint)
    assert (HERE / f"{version('vsgl')}.json").exists()
    for saved in HERE.glob("*.json"):
        for part, released in json.loads(saved.read_text()).items():
            assert [line for line in released if line not in current[part]] == [], f"{part} of {saved.stem}"


def test_a_released_client_gets_what_todays_does(release, server, client):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COVERAGE_")}
    command = [sys.executable, "-P", "-c", OLD_CLIENT, release, str(server.port)]
    printed = subprocess.check_output(command, env=environment | {"PYTHONPATH": str(release / "src")})
    params = SamplingParams(max_tokens=5, seed=0, n=2, logprobs=1, ignore_eos=True)
    outputs = [client.generate("hello", params)] * 3 + [client.chat([{"role": "user", "content": "hello"}], params)]
    expected = [[[one.text, [entry.logprob for entry in one.logprobs]] for one in out.outputs] for out in outputs]
    assert json.loads(printed) == expected


def test_the_released_examples_are_still_those_that_test_examples_runs(release):
    """If one has to change, run the released one here."""
    released = sorted(release.glob("examples/*.py"))
    assert released
    for path in released:
        assert path.read_text() == (HERE.parents[1] / "examples" / path.name).read_text()
