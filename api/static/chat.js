// The conversation. `turns` is all of its state: the screen, the next request and the stored copy are made from it.
//
// A turn has a question, a thought, an answer and a state: "running", "finished", "stopped", "cut" if it reached a
// limit, or "failed". The model is sent every turn on the screen. Only the last can lack an answer, and then it says
// that the next message will replace it.

const DRAW_MS = 80; // A fast stream is drawn no more often than this.
const FIELDS = { question: "value", system: "value", temperature: "value", thinking: "checked" };

let turns = [];
let answering = null; // An AbortController, while an answer streams.
let drawTimer = null;
let following = true; // Whether the reader is at the end of the conversation, and so wants to stay there.
let lastScrollTop = 0;

// Asking

function send(question) {
  turns = [...turns.filter((turn) => turn.answer), { question, thought: "", answer: "", state: "running" }];
  if ($("question").value === question) $("question").value = "";
  $("messages").scrollTop = $("messages").scrollHeight;
  answerTurn(turns.at(-1));
}

function chatRequest() {
  const system = $("system").value;
  const messages = turns.flatMap(({ question, thought, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer, ...(thought && { reasoning_content: thought }) },
  ]);
  return {
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages.slice(0, -1)],
    temperature: $("temperature").value ? $("temperature").valueAsNumber : null,
    enable_thinking: $("thinking").checked,
    stream: true,
    stream_options: { include_usage: true },
  };
}

async function answerTurn(turn) {
  answering = new AbortController();
  const options = { body: chatRequest(), signal: answering.signal };
  drawChat();
  save();
  // The prompt's length tells which of the engine's prefills is this one. If counting fails, so will the request.
  const counting = callForJson("tokenize", options).then(
    (counted) => Object.assign(turn, { promptTokens: counted.count, contextTokens: counted.max_model_len }),
    () => {},
  );
  try {
    let finishReason;
    for await (const { choices, usage } of chunksOf(await call("v1/chat/completions", options))) {
      turn.thought += choices[0]?.delta.reasoning_content ?? "";
      turn.answer += choices[0]?.delta.content ?? "";
      turn.usage = usage;
      finishReason = choices[0]?.finish_reason ?? finishReason;
      drawTimer ??= setTimeout(drawLastTurn, DRAW_MS);
    }
    await counting;
    turn.state = finishReason === "length" ? "cut" : "finished";
  } catch (error) {
    Object.assign(turn, options.signal.aborted ? { state: "stopped" } : { state: "failed", error: reason(error) });
  }
  answering = null;
  if (turns.includes(turn) && !turn.answer) $("question").value ||= turn.question;
  drawChat();
  save();
}

const ACTIONS = {
  copy: copyCode,
  retry() {
    send(turns.pop().question);
    $("question").focus();
  },
  shorten() {
    turns = turns.slice(Math.floor(turns.length / 2));
    ACTIONS.retry();
  },
  clear() {
    answering?.abort();
    turns = [];
    drawChat();
    save();
    $("question").focus();
  },
};

// Drawing

// What a running turn is waiting for, or "" if its tokens are coming.
function progressOf(turn) {
  if (engine.phase !== "ready" && engine.phase !== "stopping") return PHASES[engine.phase];
  const prefill = engine.view?.prefills.find(({ prompt_tokens }) => prompt_tokens === turn.promptTokens);
  const done = prefill && `${number(prefill.computed)} of ${count(prefill.tokens, "token")}`;
  if (turn.thought || turn.answer) return prefill?.tokens > turn.promptTokens ? `Reading it all again: ${done}.` : "";
  if (prefill) return `Reading the prompt: ${done}.`;
  const queued = engine.stats?.current_queue_size;
  if (queued) return `Waiting: ${count(queued, "request")} in the queue.`;
  return turn.promptTokens ? `Working on a prompt of ${count(turn.promptTokens, "token")}.` : "Sending.";
}

const isOutOfContext = (turn) =>
  turn.error?.includes("context_length_exceeded") ||
  (turn.state === "cut" && turn.usage.total_tokens >= turn.contextTokens);

// Why a turn is not a whole answer, or "" if it is one.
function faultOf(turn) {
  if (turn.state === "stopped") return "Stopped.";
  if (turn.state === "failed") return `Failed: ${turn.error.replace(/\.?$/, ".")}`;
  if (isOutOfContext(turn)) return `Cut off: the chat has filled the context of ${count(turn.contextTokens, "token")}.`;
  if (turn.state === "cut") return `Cut off at the model's limit of ${count(turn.usage.completion_tokens, "token")}.`;
  return turn.answer ? "" : "The model gave no answer.";
}

function waysOut(turn) {
  if (!isOutOfContext(turn)) return [actionButton("Retry", "retry")];
  const shorten = turns.length > 1 && actionButton("Forget the older half, and retry", "shorten");
  return [shorten, actionButton("New chat", "clear")];
}

function noteOn(turn) {
  if (turn.state === "running") return element("p.note.progress", progressOf(turn));
  const fault = faultOf(turn);
  const kind = turn.state === "failed" ? "error" : "warning";
  const fate = turn.answer ? "The model will see the answer as it is here." : "Your next message replaces this one.";
  if (!fault) return element("p.note");
  return element(`p.note.${kind}`, element("span", `${fault} ${fate}`), turn === turns.at(-1) && waysOut(turn));
}

function usageOf({ prompt_tokens, prompt_tokens_details, completion_tokens, denoise_passes }) {
  const read = `${count(prompt_tokens, "token")} in, ${number(prompt_tokens_details.cached_tokens)} of them cached`;
  return `${read}; ${number(completion_tokens)} out${denoise_passes ? `; denoising passes: ${denoise_passes}` : ""}`;
}

function turnElement(turn) {
  const { question, thought, answer, state, usage } = turn;
  const summary = state === "running" && !answer ? "Thinking…" : "Thought";
  return element(
    "article",
    element("p.question", question),
    Boolean(thought) &&
      element("details.thought", element("summary", summary), element("div.markdown", markdown(thought))),
    element("div.answer.markdown", markdown(answer)),
    noteOn(turn),
    Boolean(usage) && element("p.usage", usageOf(usage)),
  );
}

// The conversation follows its end until the reader scrolls up, and again once they have scrolled back down.
function keepingPlace(draw) {
  const box = $("messages");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
  following = isAtEnd || (following && box.scrollTop >= lastScrollTop);
  draw();
  if (following) box.scrollTop = box.scrollHeight;
  lastScrollTop = box.scrollTop;
}

function drawChat() {
  $("send").disabled = Boolean(answering);
  $("stop").disabled = !answering;
  keepingPlace(() => {
    $("welcome").hidden = turns.length > 0;
    $("system-shown").hidden = !$("system").value.trim();
    showText("system-shown", `System: ${$("system").value}`);
    show($("turns"), turns.map(turnElement));
  });
}

function drawLastTurn() {
  clearTimeout(drawTimer);
  drawTimer = null;
  if (turns.at(-1)?.state === "running") keepingPlace(() => update($("turns").lastChild, turnElement(turns.at(-1))));
}

// Keeping the conversation over a reload. Each tab has its own, until it is closed.

function save() {
  const fields = Object.entries(FIELDS).map(([id, property]) => [id, $(id)[property]]);
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, fields }));
    $("unsaved").hidden = true;
  } catch {
    $("unsaved").hidden = false;
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat")) ?? { turns: [], fields: [] };
  for (const [id, value] of saved.fields) $(id)[FIELDS[id]] = value;
  turns = saved.turns.map((turn) => (turn.state === "running" ? { ...turn, state: "stopped" } : turn));
  drawChat();
}

// Controls

function showSettings(open) {
  $("settings").hidden = !open;
  $("settings-toggle").ariaExpanded = open;
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!answering && $("question").value.trim()) send($("question").value);
  $("question").focus();
};

$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};

$("stop").onclick = () => {
  answering.abort();
  $("question").focus();
};

$("clear").onclick = ACTIONS.clear;

$("turns").onclick = ({ target, detail }) => {
  // The second click of a double click could land on the button of the answer that the first has just made.
  if (detail < 2) ACTIONS[target.dataset.action]?.(target);
};

$("settings-toggle").onclick = () => showSettings($("settings").hidden);
$("temperature").oninvalid = () => showSettings(true);
$("system").oninput = drawChat;
// Leaving the page also breaks the stream, which must not be stored as a failure.
addEventListener("beforeunload", () => answering?.abort());
addEventListener("pagehide", save);
restore();
