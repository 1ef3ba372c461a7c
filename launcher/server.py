"""One running engine and all that it holds: addresses, child processes and the HTTP server."""

import ipaddress
import os
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from vsgl.launcher.claims import check_node_ports, claim_endpoint, listen
from vsgl.launcher.fetch import fetch
from vsgl.launcher.split import check_flags, check_heads
from vsgl.launcher.supervisor import Supervisor
from vsgl.protocol.addresses import port_endpoint, user_folder
from vsgl.protocol.child import Orders, log, start_logging
from vsgl.protocol.client import Client
from vsgl.protocol.config import API_KEY_VARIABLE, PAGE_SIZE, EngineConfig
from vsgl.protocol.errors import EngineUnavailableError, InvalidRequestError
from vsgl.protocol.health import assess
from vsgl.protocol.messages import Status
from vsgl.protocol.network import shared_key
from vsgl.protocol.status import EngineState, HealthStatus

DRAIN_SECONDS = 30.0
HEALTH_SECONDS = 2.0  # A tokenizer process that takes longer to answer is not serving.
SERVING = (EngineState.READY, EngineState.DRAINING)


class Server:
    def __init__(self, config: EngineConfig) -> None:
        # Read once, so that a restarted process has the key whatever has become of the environment.
        self.config = config.model_copy(update={"shared_key": shared_key(config.shared_key)})
        self.port: int | None = None
        self.supervisor: Supervisor | None = None
        self._unstarted = Status(EngineState.UNINITIALIZED, time.time())
        self._held = ExitStack()
        self._pid = os.getpid()
        self._releasing = threading.RLock()

    @property
    def status(self) -> Status:
        return self.supervisor.status if self.supervisor else self._unstarted

    def start(self, findable: bool = False) -> None:
        """Return once it is READY. If `findable`, the endpoint is the one that `Client(port=...)` looks for."""
        try:
            self._start(findable)
        except BaseException:
            self.stop(0)
            raise

    def stop(self, timeout: float = DRAIN_SECONDS) -> None:
        """Refuse new work, give open requests `timeout` seconds, and free everything. Ctrl-C cuts the wait short."""
        if self._pid != os.getpid():  # A fork may use its parent's engine, but does not own it.
            return
        try:
            if self.supervisor:
                self.supervisor.stop(timeout)
        finally:
            if self.supervisor:
                self.supervisor.stop(0)
            with self._releasing:
                self._held.close()

    def health(self, timeout: float | None = None) -> HealthStatus:
        """Answers in every state, also when the tokenizer process cannot."""
        if self.supervisor and self.supervisor.report and self.status.state in SERVING:
            with suppress(EngineUnavailableError):
                return self.client.get_health(timeout or HEALTH_SECONDS)
        return replace(assess(self.status, self.config), status="unhealthy")

    def _start(self, findable: bool) -> None:
        config, hold = self.config, self._held.enter_context
        start_logging(config.log_level)
        check_flags(config)
        if config.node_rank:
            raise InvalidRequestError("only node 0 takes requests; start the other nodes with vsgl-launch")
        api_key = config.api_key or os.environ.get(API_KEY_VARIABLE)
        listener = None if config.port is None else hold(listen(config.host, config.port))
        if listener and not (api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            log.warning("--host %s is open to the network, and anyone there can use it; set --api-key", config.host)
        self.port = listener.getsockname()[1] if listener else None
        folder = tempfile.mkdtemp(prefix="run-", dir=user_folder())
        # Only callbacks remove files. A finalizer would also run when a fork of this program exits.
        self._held.callback(shutil.rmtree, folder, ignore_errors=True)
        private = f"ipc://{folder}/endpoint"
        self.endpoint = config.endpoint or (port_endpoint(self.port) if findable and self.port else private)
        claim_endpoint(self.endpoint, config.shared_key, self._held)
        self.client = hold(Client(self.endpoint, shared_key=config.shared_key))
        if config.nnodes > 1 and config.dist_init_addr:
            check_node_ports(config.dist_init_addr)

        self._unstarted = replace(self._unstarted, state=EngineState.LOADING)
        log.info("loading %s", config.model)
        checkpoint = fetch(config.model)
        check_heads(config, checkpoint)
        self.supervisor = Supervisor(Orders(config, str(checkpoint), self.endpoint, folder))
        if listener:
            from vsgl.launcher.http.app import create_app  # Only here, since FastAPI is slow to import.
            from vsgl.launcher.http.serving import serving

            hold(serving(listener, create_app(self.client, self.health, config, api_key)))
        self.supervisor.wait_until_ready()
        self._log_ready()

    def _log_ready(self) -> None:
        if model := self.status.model:
            split = f"tp {self.config.ranks}, ep {self.config.ep}"
            log.info("device %s, %s kernels, %s, threads a rank: %d", model.device, model.backend, split, model.threads)
            if self.config.ep > 1 and not model.experts:
                log.info("this model has no experts, so --ep changes nothing")
            if self.config.enable_apd and not model.diffusion:
                log.info("this is not a diffusion model, so --enable-apd changes nothing")
            if self.config.diffusion_cache != "none" and not (model.diffusion and model.diffusion.full_attention):
                log.info("this model's KV is exact and always kept, so --diffusion-cache changes nothing")
            log.info(
                "KV cache of %s tokens, context of %s", f"{model.pages * PAGE_SIZE:,}", f"{model.context_length:,}"
            )
        host = f"[{self.config.host}]" if ":" in self.config.host else self.config.host
        log.info("ready at %s%s", f"http://{host}:{self.port} and " if self.port else "", self.endpoint)
