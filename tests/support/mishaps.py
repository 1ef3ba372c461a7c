"""Random runs of the simulation, in which requests come and go, memory runs out, files rot and the server is killed."""

from random import Random

from support.simulation import STOP, VOCABULARY, Simulation, text
from vsgl.protocol.messages import Flush, Generation, Grammar, Layering, Pooling

# These settings of the disk tier suit the short prompts and steps here.
SMALL_DISK_TIER = {"MIN_TOKENS": 40, "FIND_TOKENS": 150, "MIN_PATIENCE": 0.2, "PATIENCE": 0}


def run_with_mishaps(seed, pages, **settings):
    """The first server is killed in the middle of its work. A second one inherits its disk, and has to finish."""
    random = Random(seed)
    texts = [[random.randrange(VOCABULARY) for _ in range(130)] for _ in range(2)]
    for _ in range(2):
        simulation = Simulation(pages, 100, layering=Layering(9, 100), **settings)
        simulation.right_drafts = 0.8
        simulation.is_late = lambda: random.random() < 0.1
        for _ in range(80):
            simulation.step()
            simulation.memory = 30 if random.random() < 0.02 and len(simulation.scheduler.running) > 1 else 1e9
            _act(simulation, random, texts)
        texts += [one.prompt + simulation.outputs[one.id] for one in simulation.submits.values()]
    simulation.memory = 1e9
    simulation.finish()


def _act(simulation, random, texts):
    action = random.random()
    files = simulation.disk.files if simulation.disk else {}
    if action < 0.12:
        prompt = _prompt(random, texts)
        grammar = random.choice([None, None, Grammar("start: /.*/", (STOP,))])
        task = Generation(None, random.choice([None, None, None, 0]), grammar, (random.randrange(len(prompt)),))
        simulation.submit(prompt, random.randrange(1, 40), task=task, salt=random.choice(["", "", "", "other"]))
    elif action < 0.13:
        simulation.submit(_prompt(random, texts), 0, task=Pooling())
    elif action < 0.16 and simulation.submits:
        simulation.abort(random.choice(list(simulation.submits)))
    elif action < 0.19:
        simulation.scheduler.receive(Flush(clears_disk=random.random() < 0.1))
    elif action < 0.24 and files:
        files[random.choice(list(files))] = None
    elif action < 0.26 and files:
        del files[random.choice(list(files))]


def _prompt(random, texts):
    return random.choice(texts)[: random.choice([20, 70, 130, 150])] + text(0, random.choice([0, 1, 20]))
