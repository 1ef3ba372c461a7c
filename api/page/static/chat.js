// The conversation. `turns` is all of its state: the screen, the next request and the stored copy are made from it.
//
// A turn has a question, its images, a thought, an answer and a state: "running", "finished", "stopped", "cut" if it
// reached a limit, or "failed". The model is sent every turn on the screen. Only the last can lack an answer, and then
// it says that the next message will replace it, and its question is back in the message box.

const DRAW_MS = 80; // A fast stream is drawn no more often than this.
const FIELDS = { question: "value", system: "value", temperature: "value", thinking: "checked" };

let turns = [];
let clearedTurns = []; // The chat before this one, which can be brought back until this one has begun.
let answering = null; // An AbortController, while an answer streams.
let drawTimer = null;

// Asking

function send(question) {
  turns = [...turns.filter((turn) => turn.answer), { question, images: attached, thought: "", answer: "" }];
  showText("image-refusal", "");
  answerLastTurn();
}

function contentOf(question, images) {
  if (!images.length) return question;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return question.trim() ? [...parts, { type: "text", text: question }] : parts;
}

// The request for an answer to the last of these turns.
function chatRequest(history, system = $("system").value) {
  const messages = history.flatMap(({ question, images, thought, answer }) => [
    { role: "user", content: contentOf(question, images) },
    { role: "assistant", content: answer, ...(thought && { reasoning_content: thought }) },
  ]);
  return {
    model: chosenModel,
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages.slice(0, -1)],
    temperature: $("temperature").value ? $("temperature").valueAsNumber : null,
    enable_thinking: $("thinking").checked,
    stream: true,
    stream_options: { include_usage: true },
  };
}

// The turns before `firstKept` are not sent. They, and any answer that the last turn has, go only once a new answer
// has begun, so a retry that fails loses nothing.
async function answerLastTurn(firstKept = 0) {
  const turn = turns.at(-1);
  const kept = turns.slice(firstKept);
  const fresh = { thought: "", answer: "", usage: null };
  Object.assign(turn, { state: "running", error: null, overflow: null, hasTokens: false, isRenewed: false });
  turn.isRefused = false;
  takeQuestion(turn);
  answering = new AbortController();
  const options = { body: chatRequest(kept), signal: answering.signal };
  $("messages").scrollTop = $("messages").scrollHeight;
  drawChat();
  save();
  // The prompt's length tells which of the engine's prefills is this one. If counting fails, so will the request.
  const counting = callForJson("tokenize", options).then(
    (counted) => Object.assign(turn, { promptTokens: counted.count, contextTokens: counted.max_model_len }),
    () => {},
  );
  let ending;
  try {
    let finishReason;
    for await (const { choices, usage } of chunksOf(await call("v1/chat/completions", options))) {
      fresh.thought += choices[0]?.delta.reasoning_content ?? "";
      fresh.answer += choices[0]?.delta.content ?? "";
      fresh.usage = usage;
      finishReason = choices[0]?.finish_reason ?? finishReason;
      turn.hasTokens = Boolean(fresh.thought || fresh.answer);
      turn.isRenewed ||= Boolean(fresh.answer || (!turn.answer && (fresh.thought || usage)));
      if (turn.isRenewed) Object.assign(turn, fresh);
      if (fresh.answer && turns.length > kept.length) {
        turns = kept;
        drawChat();
      }
      drawTimer ??= setTimeout(drawLastTurn, DRAW_MS);
    }
    await counting;
    ending = { state: finishReason === "length" ? "cut" : "finished" };
    if (!turn.isRenewed) ending = { state: "failed", error: "The model gave no new answer." };
  } catch (error) {
    ending = options.signal.aborted ? { state: "stopped" } : { state: "failed", error: reason(error) };
    ending.isRefused = error.status === 400 && !isTooLong(error.message);
  }
  const isFull = ending.state === "cut" && fresh.usage.total_tokens >= turn.contextTokens;
  if (isFull || isTooLong(ending.error)) ending.overflow = await findOverflow(turns, options.signal).catch(() => null);
  Object.assign(turn, ending);
  answering = null;
  if (turns.includes(turn)) returnQuestion(turn);
  drawChat();
  save();
}

// A question with no answer goes back to the message box, ahead of anything that has been typed there since. Its
// images go back too, unless the server has refused them, since it would then refuse the next message as well.
function returnQuestion({ question, images, answer, isRefused }) {
  const box = $("question");
  if (answer) return;
  if (!isRefused) showAttached([...images, ...without(attached, images)]);
  if (!question || leadingLength(question)) return;
  if (box.value) box.setRangeText(`${question}\n\n`, 0, 0);
  else box.value = question;
}

function takeQuestion({ question, images, answer }) {
  if (answer) return;
  $("question").setRangeText("", 0, leadingLength(question));
  showAttached(without(attached, images));
}

// How many of the message box's first characters are this question.
function leadingLength(question) {
  const { value } = $("question");
  if (value === question) return question.length;
  return value.startsWith(`${question}\n\n`) ? question.length + 2 : 0;
}

const ACTIONS = {
  copyCode: (button) => copyText(button.closest("figure").querySelector("code").textContent, button),
  copyAnswer: (button) => copyText(turns[[...$("turns").children].indexOf(button.closest("article"))].answer, button),
  retry() {
    answerLastTurn();
    $("question").focus();
  },
  shorten() {
    answerLastTurn(turns.at(-1).overflow.forget);
    $("question").focus();
  },
  editMessage() {
    $("question").focus();
  },
  editSystem() {
    showSettings(true);
    $("system").focus();
  },
  clear() {
    answering?.abort();
    if (turns.length) clearedTurns = turns;
    showTurns([]);
  },
  bringBack() {
    returnQuestion(clearedTurns.at(-1));
    showTurns(clearedTurns);
  },
};

function showTurns(shown) {
  turns = shown;
  drawChat();
  save();
  $("question").focus();
}

// A chat that is too long for the context

const isTooLong = (message) => Boolean(message?.includes("context_length_exceeded"));

// Which `part` of the prompt is too long, by the server's own counts. If it is the history, `forget` is how many of
// the oldest turns must go: half of them, or more if that is not enough.
async function findOverflow(history, signal) {
  const tokenize = (...prompt) => callForJson("tokenize", { body: chatRequest(...prompt), signal });
  const tokensOf = (...prompt) =>
    tokenize(...prompt).then(
      (counted) => counted.count,
      (error) => (isTooLong(error.message) ? Infinity : Promise.reject(error)), // The server counts only so far.
    );
  const shortest = [{ question: ".", images: [] }];
  const last = history.slice(-1);
  const context = (await tokenize(shortest, "")).max_model_len;
  const parts = { message: [last, ""], system: [shortest], both: [last] };
  for (const [part, prompt] of Object.entries(parts)) {
    const tokens = await tokensOf(...prompt);
    if (tokens >= context) return { part, context, tokens };
  }
  let forget = Math.floor(history.length / 2);
  while (forget < history.length - 1 && (await tokensOf(history.slice(forget))) >= context) {
    forget += Math.ceil((history.length - 1 - forget) / 2);
  }
  return { part: "history", context, forget };
}

function overflowText({ part, context, tokens }) {
  const holds = `the context holds ${count(context, "token")}, the answer included`;
  const needs = Number.isFinite(tokens) ? `the prompt has ${count(tokens, "token")}, and ${holds}` : holds;
  return {
    message: `This message is too long by itself: ${needs}.`,
    system: `The system prompt is too long by itself: ${needs}.`,
    both: `This message and the system prompt are too long together: ${needs}.`,
    history: `The earlier turns leave no room for this message: ${holds}.`,
  }[part];
}

function waysOutOfOverflow({ part, forget }) {
  const editMessage = actionButton("Shorten the message", "editMessage");
  const editSystem = actionButton("Shorten the system prompt", "editSystem");
  const isHalf = forget === Math.floor(turns.length / 2);
  const shorten = actionButton(`Forget the ${isHalf ? "older half" : `oldest ${forget} turns`}, and retry`, "shorten");
  return {
    message: [editMessage],
    system: [editSystem],
    both: [editMessage, editSystem],
    history: [forget > 0 && shorten, actionButton("New chat", "clear")],
  }[part];
}

// Drawing

// What a running turn is waiting for, or "" if its tokens are coming.
function progressOf(turn) {
  if (engine.phase === "not loaded") return "Waiting for the model to load.";
  if (engine.phase === "restarting") return "Waiting for the engine to start again.";
  if (engine.phase !== "ready" && engine.phase !== "stopping") return PHASES[engine.phase];
  const prefill = engine.view?.prefills.find(({ prompt_tokens }) => prompt_tokens === turn.promptTokens);
  const done = prefill && `${number(prefill.computed)} of ${count(prefill.tokens, "token")}`;
  if (turn.hasTokens && prefill?.tokens > turn.promptTokens) return `Reading it all again: ${done}.`;
  if (turn.hasTokens) return turn.isRenewed ? "" : "Thinking. This answer stays until the new one begins.";
  if (prefill) return `Reading the prompt: ${done}.`;
  const queued = engine.stats?.current_queue_size;
  if (queued) return `Waiting: ${count(queued, "request")} in the queue.`;
  return turn.promptTokens ? `Working on a prompt of ${count(turn.promptTokens, "token")}.` : "Sending.";
}

// Why a turn is not a whole answer, or "" if it is one.
function faultOf(turn) {
  if (turn.state === "stopped") return "Stopped.";
  if (turn.state === "failed" && turn.overflow) return overflowText(turn.overflow);
  if (turn.state === "failed") return `Failed: ${turn.error.replace(/\.?$/, ".")}`;
  if (turn.overflow) return `Cut off: the chat has filled the context of ${count(turn.contextTokens, "token")}.`;
  if (turn.state === "cut") return `Cut off at the model's limit of ${count(turn.usage.completion_tokens, "token")}.`;
  return turn.answer ? "" : "The model gave no answer.";
}

const waysOut = (turn) => (turn.overflow ? waysOutOfOverflow(turn.overflow) : [actionButton("Retry", "retry")]);

function noteOn(turn) {
  if (turn.state === "running") return element("p.note.progress", progressOf(turn));
  const fault = faultOf(turn);
  const kind = turn.state === "failed" ? "error" : "warning";
  const lost = turn.isRefused && turn.images.length ? ", and will not have its images" : "";
  const replaced = `Your next message replaces this one${lost}.`;
  const fate = turn.answer ? "The model will see the answer as it is here." : replaced;
  if (!fault) return element("p.note");
  return element(`p.note.${kind}`, element("span", `${fault} ${fate}`), turn === turns.at(-1) && waysOut(turn));
}

function usageOf({ prompt_tokens, prompt_tokens_details, completion_tokens, denoise_passes }) {
  const read = `${count(prompt_tokens, "token")} in, ${number(prompt_tokens_details.cached_tokens)} of them cached`;
  return `${read}; ${number(completion_tokens)} out${denoise_passes ? `; denoising passes: ${denoise_passes}` : ""}`;
}

function turnElement(turn) {
  const { question, images, thought, answer, state, usage } = turn;
  const summary = state === "running" && !answer ? "Thinking…" : "Thought";
  return element(
    "article",
    images.length > 0 && element("div.images", images.map(thumbnailOf)),
    Boolean(question.trim()) && element("p.question", question),
    Boolean(thought) &&
      element("details.thought", element("summary", summary), element("div.markdown", markdown(thought))),
    element("div.answer.markdown", markdown(answer)),
    noteOn(turn),
    element(
      "footer",
      Boolean(usage) && element("p.usage", usageOf(usage)),
      Boolean(answer) && state !== "running" && actionButton("Copy the answer", "copyAnswer"),
    ),
  );
}

const keepingPlace = followingEnd($("messages"));

function drawChat() {
  $("send").disabled = Boolean(answering);
  $("stop").disabled = !answering;
  $("models").disabled = Boolean(answering); // An answer's progress comes from the engine that is drawn.
  keepingPlace(() => {
    $("welcome").hidden = turns.length > 0;
    $("bring-back").hidden = turns.length > 0 || !clearedTurns.length;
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
    sessionStorage.setItem("chat", JSON.stringify({ turns, fields, attached }));
    $("unsaved").hidden = true;
  } catch {
    $("unsaved").hidden = false;
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat")) ?? { turns: [], fields: [] };
  for (const [id, value] of saved.fields) $(id)[FIELDS[id]] = value;
  // A tab that has stayed open while the server was upgraded may have stored a chat with no `images` or `attached`.
  const stopped = (turn) => (turn.state === "running" ? { ...turn, state: "stopped" } : turn);
  turns = saved.turns.map((turn) => ({ images: [], ...stopped(turn) }));
  showAttached(saved.attached ?? []);
  if (saved.turns.at(-1)?.state === "running") returnQuestion(turns.at(-1));
  drawChat();
}

// Controls

function showSettings(open) {
  $("settings").hidden = !open;
  $("settings-toggle").ariaExpanded = open;
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  await attaching;
  if (!answering && ($("question").value.trim() || attached.length)) send($("question").value);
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
$("bring-back").onclick = ACTIONS.bringBack;

$("turns").onclick = ({ target, detail }) => {
  // The second click of a double click could land on the button of the answer that the first has just made.
  if (detail < 2) ACTIONS[target.dataset.action]?.(target);
};

$("settings-toggle").onclick = () => showSettings($("settings").hidden);
$("temperature").oninvalid = () => showSettings(true);
$("system").oninput = drawChat;
addEventListener("beforeunload", (event) => {
  answering?.abort(); // Leaving the page also breaks the stream, which must not be stored as a failure.
  save();
  if (!$("unsaved").hidden) event.preventDefault(); // The browser then asks before it leaves.
});
// A browser may discard a hidden tab with no further event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);
restore();
