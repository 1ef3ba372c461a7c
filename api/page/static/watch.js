// Asking the server how it is, once a second and only while the page can be seen, and saying so.

const POLL_MS = 1000;
const PATIENCE_MS = 3000; // The server answers within a second however busy its model is, so this is a hang.
const PHASES = {
  connecting: "Connecting to the server.",
  ready: "",
  locked: "This server needs its API key.",
  "no model": "This server has no model yet. Get one with the command vsgl pull.",
  "not loaded": "This model is not loaded. It starts when you send a message.",
  unloading: "This model's engine is stopping. It starts again when you send a message.",
  loading: "The server is loading the model.",
  recovering: "The engine is recovering from a fault. Running answers go on when it is back.",
  restarting: "The process that held the requests has died, so any running answers have failed. It is starting again.",
  stopping: "The server is shutting down, and takes no new requests.",
  failed: "The engine has failed, and the server must be started again.",
  "not responding": "The server is not responding. This page will go on when it does.",
  stopped: "The server has stopped, or cannot be reached. This page will reconnect when it is back.",
};
const RESTING = ["no model", "not loaded", "unloading", "loading"]; // Under `vsgl serve` these are no fault.

let engine = { phase: "connecting" }; // The latest answer from /watch, and the phase that follows from it.
let drawnTokenizer = null; // The pid of the tokenizer process whose requests the view shows.

const tokenizerOf = (health) => health.processes.find(({ role }) => role === "tokenizer")?.pid;

function phaseOf({ model, health, stats }) {
  const onDemand = { uninitialized: "not loaded", error: "unloading", draining: "unloading", shutdown: "unloading" };
  const forGood = { error: "failed", draining: "stopping", shutdown: "stopped" };
  const byState = (loadsOnDemand ? onDemand : forGood)[health.state];
  if (byState) return byState;
  if (health.state === "ready" && health.model_loaded && stats) return "ready";
  if (!model.info) return "loading";
  // Requests outlive a fault only if the tokenizer process does.
  return stats && (!drawnTokenizer || tokenizerOf(health) === drawnTokenizer) ? "recovering" : "restarting";
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    await listModels(signal);
    if (!chosenModel) return { phase: "no model" };
    const query = new URLSearchParams({ model: chosenModel, after: steps.at(-1)?.time ?? 0 });
    const watched = await callForJson(`watch?${query}`, { signal });
    if (query.get("model") !== chosenModel) return poll(); // The reader has chosen another meanwhile.
    return { ...watched, phase: phaseOf(watched) };
  } catch (error) {
    listedAt = -Infinity; // The model may be gone, and a server that comes back may have others.
    if (error.status === 404) return { phase: "connecting" };
    if (error.status === 401) return { phase: "locked" };
    return { phase: error.name === "TimeoutError" ? "not responding" : "stopped" };
  }
}

function drawState({ phase, health, stats }, isLive) {
  askForKey(phase === "locked");
  showText("state", phase + (stats?.restarts ? `, after ${count(stats.restarts, "restart")}` : ""));
  const isResting = loadsOnDemand && RESTING.includes(phase);
  $("state").className = isLive ? "live" : isResting ? "resting" : "";
  $("trouble").classList.toggle("resting", isResting);
  const cause = ["recovering", "restarting", "failed", "unloading"].includes(phase) && health.last_error;
  showText("trouble", PHASES[phase] + (cause ? ` The cause: ${cause}` : ""));
  $("trouble").hidden = phase === "ready";
  $("view").classList.toggle("stale", !isLive);
  $("burst").disabled = phase !== "ready";
}

// Nothing that is drawn holds for another model, or for one whose engine has gone.
function clearView() {
  steps = [];
  drawnTokenizer = null;
  drawTimeline();
  drawFigures(null);
  for (const id of ["tree", "pages", "processes"]) show($(id), []);
  for (const id of ["moe", "state-key"]) $(id).hidden = true;
  for (const entry of $("legend").children) entry.hidden = true;
}

async function refresh() {
  engine = await poll();
  const { phase, model, health, stats, view } = engine;
  const isLive = Boolean(stats && health.model_loaded);
  drawState(engine, isLive);
  drawLastTurn();
  drawFigures(isLive && stats);
  drawProcesses(health?.processes ?? [], isLive ? (stats.requests_running ? "busy" : "idle") : phase);
  if (model) showText("model", model.name);
  const isAnother = isLive && drawnTokenizer && tokenizerOf(health) !== drawnTokenizer;
  if (isAnother || phase === "stopped" || phase === "not loaded") clearBurst();
  if (phase === "not loaded") clearView();
  if (!isLive) return;
  if (isAnother) steps = []; // It numbers its requests afresh.
  drawnTokenizer = tokenizerOf(health);
  steps = [...steps, ...view.steps.filter(({ time }) => time > (steps.at(-1)?.time ?? 0))].slice(-COLUMNS);
  drawTimeline();
  drawLegend(model.info);
  if (view.pages) drawPages(view.pages, stats);
  drawTree(view.tree);
  $("state-key").hidden = !model.info.caches.some((cache) => cache.kind === "state" && cache.owner === "model");
  drawExperts(stats.expert_load, model);
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
