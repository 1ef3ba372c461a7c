from support.stand_ins import kv_pages
from vsgl.protocol.messages import Progress, Sampling, StepResult, Submit
from vsgl.protocol.snapshot import Branch, PageCounts, Prefill, RowSummary
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.cache.radix_tree import RadixTree
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.scheduler_proc.snapshot import MAX_BRANCHES, SnapshotRecorder, list_branches


def read(tree, *pages):
    """Lock a path, as a running request does."""
    node = tree.root
    for page in pages:
        node = tree.extend(node, (page,), 0)
    return node


def test_a_shared_prefix_ends_where_its_readers_part():
    tree = RadixTree(10_000, on_evicted=lambda node: None, saved_work=lambda node: 1)
    first = read(tree, *range(7))
    for _ in range(7):
        read(tree, *range(6))
    assert list_branches(tree, {first, first.parent.parent}) == [Branch(0, 96, 8, [80]), Branch(96, 16, 1, [112])]


def test_running_requests_come_first_and_then_what_was_used_last():
    tree = RadixTree(10_000, on_evicted=lambda node: None, saved_work=lambda node: 1)
    oldest = read(tree, "chat", 1, 2)
    for burst in range(10):
        for ending in range(8):
            tree.unlock(read(tree, *[burst] * (burst + 1), ending))
    branches = list_branches(tree, ())
    assert len(branches) == MAX_BRANCHES
    assert branches[:3] == [Branch(0, 48, 1, []), Branch(0, 160, 0, []), Branch(160, 16, 0, [])]
    assert branches[10] == Branch(0, 144, 0, [])
    tree.unlock(oldest)
    assert list_branches(tree, ())[0] == Branch(0, 48, 0, [])


def test_steps_are_recorded_only_for_a_watcher_with_their_accepted_drafts():
    scheduler = Scheduler(EngineConfig(chunked_prefill_size=32), kv_pages(9), max_drafts=3)
    recorder = SnapshotRecorder(scheduler)

    def run(*tokens):
        step = scheduler.plan()
        result = StepResult([Progress(7, list(tokens))], seconds=0.01)
        scheduler.commit(step, result)
        recorder.record(step, result)

    scheduler.receive(Submit(7, [1, 2, 3, 4, 5] * 10, Sampling(50, 9)))
    run()
    assert recorder.take() is None
    recorder.request()
    snapshot = recorder.take()
    assert (snapshot.steps, snapshot.prefills, snapshot.pages) == ([], [Prefill(50, 32, 50)], PageCounts(4, 0, 5))
    run(1)
    step = scheduler.plan()
    step.rows[0].kind, step.rows[0].tokens = "verify", [1, 2, 3, 4]
    recorder.record(step, StepResult([Progress(7, [2, 3, 8])]))
    recorder.request()
    rows = [summary.rows for summary in recorder.take().steps]
    assert rows == [[RowSummary(7, "prefill", 18, 0)], [RowSummary(7, "verify", 4, 2)]]
