// Which of the server's models the page talks to and draws. Listing them and choosing one load nothing.

const LIST_MS = 15_000; // A model that is pulled appears within this time.

let chosenModel; // It is undefined until the server has listed one.
let loadsOnDemand = false; // Whether this is `vsgl serve`, whose models have an engine only while they are in use.
let listedAt = -Infinity;

// The choice stays if the server still offers it. A first visit gets a model that is loaded, if there is one.
async function listModels(signal) {
  if (performance.now() < listedAt + LIST_MS) return;
  const { data } = await callForJson("v1/models", { signal });
  loadsOnDemand = data.every(({ task }) => task);
  const forChat = data.filter(({ task }) => task === "generate");
  const names = (forChat.length ? forChat : data).map(({ id }) => id);
  const offered = (...wanted) => wanted.find((name) => names.includes(name));
  const isUndecided = names.length > 1 && !offered(chosenModel, localStorage.getItem("model"));
  const loaded = isUndecided ? Object.keys((await callForJson("health", { signal })).models ?? {}) : [];
  show($("models"), names.map((name) => new Option(name, name)));
  $("models").hidden = names.length < 2;
  $("model").hidden = names.length !== 1;
  chooseModel(offered(chosenModel, localStorage.getItem("model"), ...loaded, names[0]));
  listedAt = names.length ? performance.now() : -Infinity;
}

function chooseModel(name) {
  $("models").value = name;
  if (name === chosenModel) return;
  chosenModel = name;
  clearView();
  clearBurst();
}

$("models").onchange = () => {
  chooseModel($("models").value);
  localStorage.setItem("model", chosenModel);
  refresh();
};
