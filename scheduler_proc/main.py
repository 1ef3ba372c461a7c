"""The scheduler process: the engine's main loop, and its sockets to the workers on this host and on others."""

from dataclasses import replace
from operator import attrgetter

from vsgl.protocol.messages import FromWorker, ModelInfo, SnapshotRequest, Step, StepResult, ToScheduler
from vsgl.protocol.supervision import Loaded, ToTokenizer
from vsgl.protocol.transport import Hub, Inbox, Outbox
from vsgl.runtime.child import HEARTBEAT_SECONDS, ChildArgs, SupervisorLink
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.scheduler_proc.snapshot import SnapshotRecorder


def serve(args: ChildArgs, supervisor: SupervisorLink) -> None:
    inbox = Inbox[ToScheduler](args.engine_core_address("scheduler"), ToScheduler)
    tokenizer = Outbox[ToTokenizer](args.address("tokenizer"))
    workers = Workers(args, supervisor)
    model = workers.wait_until_loaded()
    scheduler = Scheduler(
        args.config, model.caches, model.attention_doubles_at, model.max_drafts, model.layering, model.has_mtp
    )
    snapshots = SnapshotRecorder(scheduler)
    supervisor.send(Loaded(model))

    ahead: Step | None = None  # A step that the workers were sent before the last one had ended.
    while True:
        supervisor.heartbeat()
        messages = inbox.drain(timeout=HEARTBEAT_SECONDS if scheduler.idle else 0)
        if scheduler.idle and not messages:
            continue
        for message in messages:
            if isinstance(message, SnapshotRequest):
                snapshots.request()
            else:
                scheduler.receive(message)
        step = ahead or workers.start(scheduler.plan())
        # The last step's tokens go out only now, so that they are detokenized while the workers run this step.
        output = scheduler.take_output()
        output.snapshot = snapshots.take()
        tokenizer.send(output)
        if step:
            ahead = workers.start(scheduler.plan_ahead(step))
            result = workers.result()
            scheduler.commit(step, result)
            snapshots.record(step, result)


class Workers:
    """The scheduler's sockets to every worker. Nothing here has a deadline, since the launchers watch the workers."""

    def __init__(self, args: ChildArgs, supervisor: SupervisorLink) -> None:
        self.args = args
        self.supervisor = supervisor
        self.results = Inbox[FromWorker](args.engine_core_address("results"), FromWorker)
        self.local = [Outbox[Step](args.engine_core_address(f"worker-{rank}")) for rank in args.config.local_ranks]
        self.remote: dict[bytes, ModelInfo] = {}
        if args.config.nnodes > 1:
            self.hub = Hub[ModelInfo, Step](args.node_address("scheduler"), args.config.shared_key, ModelInfo)

    def wait_until_loaded(self) -> ModelInfo:
        loaded = []
        for _ in self.local:
            info = self._receive()
            assert isinstance(info, ModelInfo)
            loaded.append(info)
        while len(loaded) + len(self.remote) < self.args.config.ranks:
            self.supervisor.heartbeat()
            # A worker of an earlier engine core may still be calling, and is ignored.
            callers = self.hub.drain(HEARTBEAT_SECONDS)
            self.remote |= {peer: info for peer, info in callers if self.args.is_in_engine_core(peer)}
        # A page or a slot has the same number on every rank, so the smallest pool decides how many there are.
        specs = [spec for info in [*loaded, *self.remote.values()] for spec in info.caches]
        names = dict.fromkeys(spec.name for spec in specs)  # Only rank 0 has the drafter's.
        smallest = (min((spec for spec in specs if spec.name == name), key=attrgetter("size")) for name in names)
        return replace(loaded[0], caches=tuple(smallest))

    def start(self, step: Step | None) -> Step | None:
        """Send a step, if there is one, to every worker. Returns that step."""
        if step:
            for peer in self.remote:
                self.hub.send(peer, step)
            for worker in self.local:
                worker.send(step)
        return step

    def result(self) -> StepResult:
        result = self._receive()
        assert isinstance(result, StepResult)
        return result

    def _receive(self) -> FromWorker:
        while True:
            self.supervisor.heartbeat()
            if message := self.results.receive(HEARTBEAT_SECONDS):
                return message
