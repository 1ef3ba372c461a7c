import os
import resource
import signal
import socket
import sys
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Before torch loads: the servers under test share these cores.

import pytest
import torch
from hypothesis import HealthCheck, settings
from numba.core.dispatcher import Dispatcher

if not torch.cuda.is_available():  # Before anything imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("support")

from support.checkpoints import HYBRID, HYBRID_MOE, MOE, make_agent_tokenizer, make_tokenizer, write_checkpoint  # noqa: E402
from support.encoders import write_encoder  # noqa: E402
from support.gguf_files import SHAPES, write_gguf  # noqa: E402
from support.servers import KEY, Launched, Served, assert_settles, home_with_no_models  # noqa: E402
from support.stores import put_in_ollama  # noqa: E402
from support.vision import write_seeing_hybrid  # noqa: E402
from vsgl import Engine  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
# One test opens a thousand connections.
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most_files), most_files))


def pytest_configure(config):
    if config.getoption("cov_source", None):
        folders = [str(Path(__file__).with_name("support") / "startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        Dispatcher.compile = compile_uncounted


def compile_uncounted(function, signature, usual=Dispatcher.compile):
    """Counting would make the compiler much slower. `test_simd.py` runs what only a compiler does."""
    tracer = sys.gettrace()
    if function.__module__.startswith("vsgl"):
        sys.settrace(None)
    try:
        return usual(function, signature)
    finally:
        sys.settrace(tracer)


def pytest_collection_modifyitems(items):
    """The kernels early, which compiles them, and meanwhile in the other process what does not need them.

    `test_simd.py` must be the first file of its process. numba types an intrinsic once, so after an uncounted
    compile those lines would never run again.
    """
    order = ["kernels/test_simd", "kernels/test_kernels", "gpu/test_kernels", "scheduler_proc", "launcher"]
    order += ["tokenizer_proc", "protocol", ""]
    items.sort(key=lambda item: [item.nodeid.startswith(f"tests/{start}") for start in order], reverse=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny-moe"), **MOE)


@pytest.fixture(scope="session")
def tiny_long(tmp_path_factory):
    """The same, with a context that no test waits to the end of."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-long"), max_position_embeddings=200_000)


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny-hybrid"), **HYBRID, max_position_embeddings=8192)


@pytest.fixture(scope="session")
def tiny_hybrid_moe(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny-hybrid-moe"), **HYBRID_MOE)


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("tiny-bert"))


@pytest.fixture(scope="session")
def tiny_cross_encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("tiny-cross-encoder"), labels=1)


@pytest.fixture(scope="session")
def tiny_seeing(tmp_path_factory):
    return write_seeing_hybrid(tmp_path_factory.mktemp("tiny-seeing"))


@pytest.fixture(scope="session")
def shared_seeing(tiny_seeing):
    with Launched(tiny_seeing, "--dtype", "float32", "--chunked-prefill-size", 37, "--threads", 1) as server:
        yield server.ready()


@pytest.fixture
def seeing(shared_seeing):
    """A Qwen3.5 with a vision tower, in the exact mode and with odd chunks."""
    yield from shared_seeing.lent()


@pytest.fixture(scope="session")
def hf_tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def shared_server(tiny_long):
    with Launched(tiny_long, "--kv-cache-tokens", 400_000, "--context-length", 100_000, "--task", "embed") as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """It has a large pool, and embeds too. It starts each test with a cold cache, and must end it balanced."""
    yield from shared_server.lent()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def tiny_agent(tmp_path_factory):
    """It has tokens for thoughts and tool calls, and as many vocabulary rows as Qwen3."""
    shape = {"vocab_size": 152_000, "hidden_size": 16, "max_position_embeddings": 5000}
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny-agent"), **shape)
    make_agent_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def shared_agent(tiny_agent):
    flags = ["--threads", 1, "--served-model-name", "agent", "--allowed-origins", "https://app.example"]
    with Launched(tiny_agent, *flags, env=os.environ | {"VSGL_API_KEY": KEY}) as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server.ready()


@pytest.fixture
def agent(shared_agent):
    """A server of that model, behind an API key."""
    yield from shared_agent.lent()


@pytest.fixture(scope="session")
def shared_cramped(tiny_long):
    settings = {"kv_cache_tokens": 256, "chunked_prefill_size": 7, "threads": 1, "context_length": 512}
    with Engine(tiny_long, max_concurrent=8, max_queue_size=8, task="embed", **settings) as engine:
        yield engine


@pytest.fixture
def cramped(shared_cramped):
    """The same model with 16 pages, chunks of 7 tokens, one thread, and room for 16 requests."""
    shared_cramped.flush_cache()
    yield shared_cramped
    assert_settles(shared_cramped)


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-gguf")
    return write_gguf(write_checkpoint(folder / "source", **SHAPES["qwen3"]), folder / "tiny-Q4_K_M.gguf")


@pytest.fixture(scope="session")
def shared_served(tiny_long, tiny, tiny_gguf, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "config/vsgl").mkdir(parents=True)
    tables = f'[one]\nmodel = "{tiny_long}"\ncontext-length = 65536\n\n[two]\nmodel = "{tiny}"\n'
    (home / "config/vsgl/models.toml").write_text(tables)
    parameters = {"temperature": 0, "num_predict": 5, "stop": ["<|im_start|>user", "</a>"]}
    put_in_ollama(home / "ollama", "registry.ollama.ai/library/tiny/latest", tiny_gguf, params=parameters, system="Hi.")
    environment = home_with_no_models(home)
    with Served([], "--threads", 1, "--kv-cache-dir", home / "kv", env=environment) as server:
        server.home = home
        server.environment = environment
        yield server.ready()


@pytest.fixture
def served(shared_served):
    """`vsgl serve`. It offers "one" and "two" from its models file, and "tiny:latest" from Ollama's store."""
    yield shared_served
    assert "Traceback" not in shared_served.log


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
