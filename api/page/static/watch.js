// Asking the server how it is, once a second and only while the page can be seen, and saying so.

const POLL_MS = 1000;
const PATIENCE_MS = 3000; // The server answers within a second however busy its model is, so this is a hang.
const PHASES = {
  connecting: "Connecting to the server.",
  ready: "",
  locked: "This server needs its API key.",
  loading: "The server is loading the model.",
  recovering: "The engine is recovering from a fault. Running answers go on when it is back.",
  stopping: "The server is shutting down, and takes no new requests.",
  failed: "The engine has failed, and the server must be started again.",
  "not responding": "The server is not responding. This page will go on when it does.",
  stopped: "The server has stopped, or cannot be reached. This page will reconnect when it is back.",
};

let engine = { phase: "connecting" }; // The latest answer from /watch, and the phase that follows from it.
let startTime = null; // Of the server that the timeline's steps came from.

function phaseOf({ model, health, stats }) {
  const byState = { error: "failed", draining: "stopping", shutdown: "stopped" }[health.state];
  if (byState) return byState;
  if (health.state === "ready" && health.model_loaded && stats) return "ready";
  return model.info ? "recovering" : "loading";
}

async function poll() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const watched = await callForJson(`watch?after=${steps.at(-1)?.time ?? 0}`, { signal });
    return { ...watched, phase: phaseOf(watched) };
  } catch (error) {
    if (error.status === 401) return { phase: "locked" };
    return { phase: error.name === "TimeoutError" ? "not responding" : "stopped" };
  }
}

function drawState({ phase, health, stats }, isLive) {
  askForKey(phase === "locked");
  showText("state", phase + (stats?.restarts ? `, after ${count(stats.restarts, "restart")}` : ""));
  $("state").className = isLive ? "live" : "";
  const cause = ["recovering", "failed"].includes(phase) && health.last_error;
  showText("trouble", PHASES[phase] + (cause ? ` The cause: ${cause}` : ""));
  $("trouble").hidden = phase === "ready";
  $("view").classList.toggle("stale", !isLive);
  $("burst").disabled = phase !== "ready";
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
  if (!isLive) return;
  if (stats.start_time !== startTime) steps = [];
  startTime = stats.start_time;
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
