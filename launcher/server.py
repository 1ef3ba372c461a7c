"""One running engine and all that it holds: its addresses, its supervisor and its HTTP server.

`vsgl-launch` and `Engine` each make one. `vsgl serve` makes one with no HTTP server for each model that it loads.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from vsgl.checkpoint.card import ModelCard, read_card
from vsgl.client.client import Client
from vsgl.launcher.adapters import ServedModel, find_served_model
from vsgl.launcher.addresses import check_node_ports, claim_endpoint, listen_for_http, url_of
from vsgl.launcher.keeper import Keeper
from vsgl.launcher.pinning import read_user_files
from vsgl.launcher.preflight import (
    check_disk_cache,
    check_parallelism,
    check_speculation,
    find_draft_checkpoint,
)
from vsgl.launcher.starter import Starter
from vsgl.launcher.supervisor import Supervisor
from vsgl.protocol.errors import EngineUnavailableError, InvalidRequestError
from vsgl.protocol.messages import PAGE_SIZE, ModelInfo
from vsgl.protocol.status import EngineState, HealthStatus
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime import log, log_label, log_output, start_logging
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.host import port_endpoint

DRAIN_SECONDS = 30.0
HEALTH_SECONDS = 2.0  # A tokenizer process that takes longer than this to answer is not serving.
SERVING = (EngineState.READY, EngineState.DRAINING)


class Server:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.port: int | None = None
        self.supervisor: Supervisor | None = None
        self._early_status = SupervisorStatus(EngineState.UNINITIALIZED, time.time())  # Until there is a supervisor.
        self._resources = ExitStack()
        self._release_lock = threading.RLock()
        self._pid = os.getpid()
        self._is_cancelled = False
        self._card: ModelCard | None = None

    @property
    def status(self) -> SupervisorStatus:
        return self.supervisor.status if self.supervisor else self._early_status

    def start(self, findable: bool = False) -> None:
        """Return once the engine is READY. If `findable`, its endpoint is the one that `Client(port=...)` looks for."""
        try:
            self._start(findable)
        except BaseException:
            self.stop(0)
            raise

    def cancel(self) -> None:
        """Make a `start` on another thread give up."""
        self._is_cancelled = True

    def stop(self, timeout: float = DRAIN_SECONDS) -> None:
        """Refuse new work, give open requests `timeout` seconds, and free everything. Ctrl-C cuts the wait short."""
        if self._pid != os.getpid():  # A fork may use its parent's engine, but does not own it.
            return
        try:
            if self.supervisor:
                self.supervisor.stop(timeout)
        finally:
            with self._release_lock:
                self._resources.close()
            log_output.flush()

    def health(self, timeout: float | None = None) -> HealthStatus:
        """This answers in every state, even when the tokenizer process cannot."""
        if self.supervisor and self.supervisor.report and self.status.state in SERVING:
            with suppress(EngineUnavailableError):
                return self.client.get_health(timeout or HEALTH_SECONDS)
        health = self.status.health(self.config.max_concurrent, self.config.max_queue_size)
        # After a fault, the workers may be back before the tokenizer process is.
        is_loaded = health.model_loaded and bool(self.supervisor and self.supervisor.report)
        return replace(health, status="unhealthy", model_loaded=is_loaded)

    def card(self) -> ModelCard:
        if not self.supervisor:
            raise self.status.refusal()
        self._card = self._card or read_card(Path(self.supervisor.args.checkpoint), self.config.task)
        return self._card

    def _start(self, findable: bool) -> None:
        config = self.config
        start_logging(config.log_level)
        check_parallelism(config)
        check_speculation(config)
        check_disk_cache(config)
        if config.node_rank:
            raise InvalidRequestError("only node 0 takes requests; start the other nodes with vsgl-launch")
        user_files = read_user_files(config)
        listener = None if config.port is None else self._claim_port(config.port)
        keeper = Keeper(self._resources)
        run_folder = keeper.make_run_folder()
        private_endpoint = f"ipc://{run_folder}/endpoint"
        self.endpoint = config.endpoint or (port_endpoint(self.port) if findable and self.port else private_endpoint)
        claim_endpoint(self.endpoint, config.shared_key, self._resources, keeper)
        self.client = self._resources.enter_context(Client(self.endpoint, shared_key=config.shared_key))
        if config.nnodes > 1:
            check_node_ports(*config.rendezvous)

        self._early_status = replace(self._early_status, state=EngineState.LOADING)
        log.info("loading %s", config.model)
        starter = self._resources.enter_context(closing(Starter()))
        starter.preload(config)
        # This comes before the download, so that callers are told that the engine is loading.
        reconfigure_http = self._serve_http(listener) if listener else None
        served = find_served_model(config)
        self.config = config = served.config
        if reconfigure_http:
            reconfigure_http(config)
        user_files = replace(user_files, template=user_files.template or served.template)
        self.supervisor = Supervisor(self._child_args(served, run_folder), keeper, user_files, starter)
        _log_model(config, self.supervisor.wait_until_ready(lambda: self._is_cancelled))
        log.info("ready at %s%s", f"{url_of(config.host, self.port)} and " if self.port else "", self.endpoint)

    def _child_args(self, served: ServedModel, run_folder: str) -> ChildArgs:
        config = served.config
        checkpoint = served.checkpoint
        draft = str(find_draft_checkpoint(config, checkpoint).folder) if config.uses_draft_model else None
        folder = str(checkpoint.folder)
        return ChildArgs(
            config,
            folder,
            self.endpoint,
            run_folder,
            draft_checkpoint=draft,
            adapters=served.adapters,
            log_label=log_label.model,
        )

    def _claim_port(self, port: int) -> socket.socket:
        listener = self._resources.enter_context(listen_for_http(self.config, port))
        self.port = listener.getsockname()[1]
        return listener

    def _serve_http(self, listener: socket.socket) -> Callable[[EngineConfig], None]:
        # FastAPI is slow to import, and an `Engine` with no port does not need it.
        from vsgl.api.http.server import serving
        from vsgl.api.models import OneModel
        from vsgl.api.routes import create_app

        models = OneModel(self, self.config)
        self._resources.enter_context(serving(listener, create_app(models), self.config))
        return models.reconfigure


def _log_model(config: EngineConfig, model: ModelInfo) -> None:
    split = f"tp {config.ranks}, ep {config.ep}"
    log.info("device %s, %s kernels, %s, threads a rank: %d", model.device, model.backend, split, model.threads)
    recomputes_kv = model.diffusion and model.diffusion.full_attention
    for flag, has_no_effect, reason in [
        ("--ep", config.ep > 1 and not model.experts, "this model has no experts"),
        ("--enable-apd", config.enable_apd and not model.diffusion, "this is not a diffusion model"),
        ("--diffusion-cache", config.diffusion_cache != "none" and not recomputes_kv, "this model's KV is always kept"),
        ("--speculative-tokens", config.speculative_tokens and model.diffusion, "this is a diffusion model"),
        ("--draft-model", config.draft_model and not config.uses_draft_model, "--speculative-tokens is 0"),
    ]:
        if has_no_effect:
            log.info("%s, so %s changes nothing", reason, flag)
    if model.max_drafts:
        drafter = "the model's MTP head" if model.has_mtp else config.draft_model
        source = f"prompt lookup and {drafter}" if drafter else "prompt lookup"
        log.info("speculative decoding with up to %d drafts a step, from %s", model.max_drafts, source)
    log.info("KV cache of %s tokens, context of %s", f"{model.pages * PAGE_SIZE:,}", f"{model.context_length:,}")
    if pages := model.cache_size("window"):
        log.info("%s more tokens of KV for the layers with a sliding window", f"{pages * PAGE_SIZE:,}")
    if slots := model.cache_size("state"):
        log.info("%d slots for recurrent state, which running requests and snapshots share", slots)
