// Calls to the server, and the form that asks for its API key.

const LOST = "The connection to the server was lost.";

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// This says why a call failed. Any error but a refusal comes from the network.
const reason = (error) => (error instanceof Refusal ? error.message : LOST);

async function call(path, { body, signal, key = sessionStorage.getItem("key") } = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, with one character for each, so the key goes as its UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) throw new Refusal("This server needs its API key.", 401);
  const answer = await response.json().catch(() => null); // A proxy may answer with a page of its own.
  throw new Refusal(answer?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

const callForJson = async (...options) => (await call(...options)).json();

// The chunks of a stream of server-sent events.
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new Error("the stream broke off");
}

function askForKey(needed) {
  if ($("key-form").hidden === !needed) return;
  $("key-form").hidden = !needed;
  $(needed ? "key" : "question").focus();
}

// Only a key that the server has accepted is kept.
$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  showText("key-refusal", "");
  try {
    await call("v1/models", { key });
    sessionStorage.setItem("key", key);
    $("key").value = "";
    await refresh();
  } catch (error) {
    const advice = /^["'“‘„]/.test(key) ? "Try it without the quotation marks." : "Check it, and try again.";
    showText("key-refusal", error.status === 401 ? `The server refused this key. ${advice}` : reason(error));
    $("key").select();
  }
};
