// The burst: eight requests with one shared prefix, to show batching and the prefix cache.

const GUIDE =
  "You write short and friendly travel notes for curious readers who have one day in a new city. Name one place to " +
  "see in the morning, one dish to try at noon, and one walk for the evening. Prefer what local people enjoy to what " +
  "is famous. Say how long each takes and roughly what it costs. Use plain words, keep to three sentences, and never " +
  "invent an address or an opening time.";
const CITIES = ["Oslo", "Lima", "Cairo", "Kyoto", "Perth", "Quito", "Accra", "Riga"];
const BURST_TOKENS = 32;
const BURST_HINT = $("burst-report").firstElementChild.cloneNode(true);

let bursting = false;

const clearBurst = () => show($("burst-report"), [BURST_HINT.cloneNode(true)]);

function savingOf({ prompt_tokens, prompt_tokens_details: { cached_tokens }, completion_tokens }) {
  const work = `${number(prompt_tokens - cached_tokens)} and wrote ${number(completion_tokens)}`;
  const saved = `${number(cached_tokens)} of the ${number(prompt_tokens)} prompt tokens`;
  return `The cache saved ${saved} (${percent(cached_tokens, prompt_tokens)}). The model read ${work}.`;
}

// The prompts are folded, so that the report takes no more room than the hint.
function drawBurst(prefix, endings, outcome) {
  const prompts = element(
    "details",
    element("summary", outcome),
    element("p.shared", element("b", "All eight prompts start with: "), prefix),
    element("p.endings", element("b", "Each ends in its own way: "), endings.map((ending) => element("span", ending))),
  );
  show($("burst-report"), [prompts, actionButton("Close", "close")]);
}

$("burst-report").onclick = ({ target }) => {
  if (target.dataset.action !== "close") return;
  clearBurst();
  $("burst").focus();
};

$("burst").onclick = async () => {
  if (bursting) return;
  bursting = true;
  // A new number makes a new prefix, so that each burst has to compute it once.
  const prefix = `Guide ${Date.now() % 1_000_000}. ${GUIDE}`;
  const endings = CITIES.map((city) => `A day in ${city}:`);
  const prompt = endings.map((ending) => `${prefix}\n${ending}`);
  const body = { model: chosenModel, prompt, max_tokens: BURST_TOKENS, ignore_eos: true };
  drawBurst(prefix, endings, element("span.outcome.progress", "Running."));
  let outcome;
  try {
    const { usage } = await callForJson("v1/completions", { body });
    outcome = element("b.outcome", savingOf(usage));
  } catch (error) {
    outcome = element("span.outcome.error", `Failed: ${reason(error)}`);
  }
  // Meanwhile the report may have been closed, or have gone with its engine.
  if ($("burst-report").querySelector(".progress")) drawBurst(prefix, endings, outcome);
  bursting = false;
};
