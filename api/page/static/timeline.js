// The timeline of steps, and the sentence about the step that the reader points at or slides to.

const COLUMNS = 60;
let steps = []; // The oldest comes first.
let chosenStep = null; // While the reader has chosen none that is still there, the newest is described.

const followsRestart = (column) => column > 0 && steps[column].restarts > steps[column - 1].restarts;

// Each request's runs of like rows. An element for each row would take several percent of a laptop's CPU.
function runsByRequest() {
  const lanes = new Map();
  steps.forEach(({ rows }, column) => {
    for (const row of rows) {
      if (!lanes.has(row.id)) lanes.set(row.id, []);
      const last = lanes.get(row.id).at(-1);
      if (last?.kind === row.kind && row.kind !== "verify" && last.column + last.length === column) last.length += 1;
      else lanes.get(row.id).push({ ...row, column, length: 1 });
    }
  });
  return lanes;
}

// A verify row has the request's own token and then its drafts. Its bar is split by the share that was accepted.
function barOf({ kind, tokens, accepted, column, length }) {
  const style = { "grid-column": `${column + 1} / span ${length}`, "--steps": length };
  if (kind === "verify") style["--accepted"] = percent(accepted, tokens - 1);
  return styled(element(`i.${kind}`), style);
}

function describeRow({ kind, tokens, accepted }) {
  if (kind === "encode") return "encode of part of an image";
  if (kind !== "verify") return `${kind} of ${count(tokens, "token")}`;
  return `verify of ${count(tokens - 1, "draft")}, ${accepted} accepted and ${tokens - 1 - accepted} rejected`;
}

// The slider has one position for each step, under that step's column.
function describeStep() {
  const column = steps.includes(chosenStep) ? steps.indexOf(chosenStep) : steps.length - 1;
  Object.assign(styled($("step"), { "--steps": steps.length }), { max: Math.max(0, steps.length - 1), value: column });
  $("timeline").style.setProperty("--chosen", column);
  if (column < 0) return showText("step-text", "No step has run since this page was opened.");
  const { seconds, rows } = steps[column];
  const groups = Map.groupBy(rows, describeRow);
  const parts = [...groups].map(([what, alike]) => `${alike.map(({ id }) => `#${id}`).join(", ")}: ${what}.`);
  const which = followsRestart(column) ? "The marked step, the first after a restart," : "The marked step";
  showText("step-text", `${which} took ${number(Math.ceil(1000 * seconds))} ms. ${parts.join(" ")}`);
}

function chooseStep(column) {
  chosenStep = column < steps.length - 1 ? steps[Math.max(0, column)] : null;
  describeStep();
}

const followingNewestRequests = followingEnd($("timeline"));

function drawTimeline() {
  const restarts = [...steps.keys()].filter(followsRestart);
  const mark = (column) => styled(element("b.restart"), { "grid-column": column + 1 });
  const lane = ([id, runs]) =>
    element("div.lane", element("span", `#${id}`), element("div", runs.map(barOf), restarts.map(mark)));
  followingNewestRequests(() => show($("timeline"), [...runsByRequest()].map(lane)));
  describeStep();
}

// Any model can pool, but few are asked to. So a kind of row is listed if it is this model's usual work, or is seen.
function drawLegend({ diffusion, max_drafts, head }) {
  const generates = head === "vocabulary";
  const isUsual = {
    prefill: !diffusion?.full_attention,
    decode: generates && !diffusion,
    verify: generates && max_drafts > 0,
    denoise: Boolean(diffusion),
    pool: !generates,
  };
  const seen = new Set(steps.flatMap(({ rows }) => rows.map(({ kind }) => kind)));
  if ([...steps.keys()].some(followsRestart)) seen.add("restart");
  for (const entry of $("legend").children) entry.hidden = !isUsual[entry.className] && !seen.has(entry.className);
}

function pointAtStep({ clientX }) {
  const track = $("timeline").querySelector(".lane > div")?.getBoundingClientRect();
  if (track) chooseStep(Math.floor((COLUMNS * (clientX - track.left)) / track.width));
}

$("timeline").onpointermove = pointAtStep;
$("timeline").onpointerdown = pointAtStep;
$("step").oninput = () => chooseStep($("step").valueAsNumber);
