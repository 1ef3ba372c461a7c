// Making elements and putting them on the page. Text only ever becomes text nodes, and is never parsed as HTML.

const $ = (id) => document.getElementById(id);

// `name` is a tag and its classes, as in "p.hint". Children that are false or null are left out.
function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  for (const className of classes) made.classList.add(className);
  for (const child of children.flat()) if (child !== false && child !== null) made.append(child);
  return made;
}

function styled(made, style) {
  for (const [property, value] of Object.entries(style)) made.style.setProperty(property, value);
  return made;
}

// The button has no handler of its own. Its container looks at `data-action` when it is clicked.
function actionButton(label, action) {
  const button = element("button", label);
  button.dataset.action = action;
  return button;
}

// Make the parent's children look like these nodes, by changing only what differs. That keeps the reader's selection,
// focus and open folds, and leaves little to paint on the CPU cores that the model needs.
function show(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.forEach((node, at) => (old[at] ? update(old[at], node) : parent.append(node)));
  for (const spare of old.slice(nodes.length)) spare.remove();
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old.nodeName !== node.nodeName) return old.replaceWith(node);
  if (node instanceof Text) {
    return node.data.startsWith(old.data) ? old.appendData(node.data.slice(old.length)) : old.replaceWith(node);
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = node.style.cssText; // The content security policy forbids the attribute.
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  show(old, [...node.childNodes]);
}

// Setting the same text again would make a screen reader repeat it.
function showText(id, text) {
  show($(id), [new Text(text)]);
}

// Returns a function that draws in a box. The box follows its end until the reader scrolls up, and again once they have
// scrolled back down.
function followingEnd(box) {
  let following = true;
  let lastScrollTop = 0;
  return (draw) => {
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    following = isAtEnd || (following && box.scrollTop >= lastScrollTop);
    draw();
    if (following) box.scrollTop = box.scrollHeight;
    lastScrollTop = box.scrollTop;
  };
}

async function copyText(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A browser gives no clipboard to a page that comes from another host without TLS.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}

const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) => `${Math.round((100 * part) / whole)}%`;
