// The Markdown that models write, as DOM nodes. HTML in it stays text, and an image becomes a link, so that an answer
// can neither run nor load anything. A block that has not ended yet runs to the end, since answers come in pieces.

const MAX_NESTING = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})([^`]{0,100})$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,80} *$/;
const QUOTE = /^ {0,3}>(?!>>) ?/; // Three marks are Python's prompt.
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Each span has a bounded length, so that a mark that is never closed does not cost a search to the end of the text.
// Models write code and formulas in plain text too, so `f(x)**2`, `x^*` and `__init__` open no emphasis.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!.+-])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<address>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /\*\*\*(?=[^\s*])(?<both>[^*]{1,1000}?)(?<=\S)\*\*\*/,
    /(?<![\w)\]}^])(?!__\w+__)(?<pair>\*\*|__)(?=\S)(?<strong>.{1,1000}?)(?<=\S)\k<pair>(?![*_])/,
    /(?<![\w*)\]}^])(?<mark>[*_])(?=[^\s*_])(?<emphasis>.{1,1000}?)(?<=[^\s*_])\k<mark>(?![\w*])/,
    /~~(?=\S)(?<deleted>.{1,1000}?)(?<=\S)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const markdown = (text) => blocks(text.split(/\r?\n/), 0);
const indentOf = (line) => line.length - line.trimStart().length;

// Remove the indent that all the lines share, up to `most` characters, so that they keep their shape.
function dedent(lines, most = Infinity) {
  const shared = lines.filter((line) => line.trim()).reduce((least, line) => Math.min(least, indentOf(line)), most);
  return lines.map((line) => line.slice(shared));
}

// Each reader takes the lines and the place of one. If its kind of block starts there, it returns the block's element
// and the place of the line after it.
const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable];

function blocks(lines, depth) {
  if (depth > MAX_NESTING) return [element("p", lines.join("\n"))];
  const made = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) made.push(element("p", inline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const block = READERS.reduce((found, read) => found ?? read(lines, at, depth), undefined);
    if (block || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at].trimEnd());
    if (block) made.push(block.node);
    at = block?.end ?? at + 1;
  }
  endParagraph();
  return made;
}

// The place of the first line from `start` on that does not belong.
function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end])) end += 1;
  return end;
}

// If this line opens a fence, perhaps after an item's marker, this is the place of the line that closes it. A fence
// that is indented much further is part of the code, as in a docstring.
function closingFence(lines, at) {
  const [, indent, fence] = FENCE.exec(lines[at].replace(ITEM, (marker) => " ".repeat(marker.length))) ?? [];
  if (!fence) return;
  const isFence = (line) => line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
  return endOfRun(lines, at + 1, (line) => !isFence(line) || indentOf(line) >= indent.length + 4);
}

function readFence(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const end = closingFence(lines, at);
  const code = dedent(lines.slice(at + 1, end), indent.length);
  const caption = element("figcaption", element("span", language.trim()), actionButton("Copy", "copy"));
  return { end: end + 1, node: element("figure", caption, element("pre", element("code", code.join("\n")))) };
}

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return { end: at + 1, node: element(`h${Math.min(6, marks.length + 2)}`, inline(text)) };
}

function readRule(lines, at) {
  if (RULE.test(lines[at])) return { end: at + 1, node: element("hr") };
}

function readQuote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return { end, node: element("blockquote", blocks(inner, depth + 1)) };
}

// An item has its first line, and the lines after it that are blank or indented further. It also has all of any fence
// that opens in it, since models often indent the fence but not the code.
function endOfItem(lines, start, indent) {
  let end = start;
  do end = (closingFence(lines, end) ?? end) + 1;
  while (end < lines.length && (!lines[end].trim() || indentOf(lines[end]) > indent));
  return end;
}

function readList(lines, at, depth) {
  const [marker, indent, firstNumber] = ITEM.exec(lines[at]) ?? [];
  if (!marker) return;
  const node = element(firstNumber ? "ol" : "ul");
  if (firstNumber) node.start = firstNumber;
  let end = at;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && !item[2] === !firstNumber; ) {
    const start = end;
    end = endOfItem(lines, start, indent.length);
    const later = dedent(lines.slice(start + 1, end));
    node.append(element("li", blocks([lines[start].slice(item[0].length), ...later], depth + 1)));
  }
  return { end, node };
}

function readTable(lines, at) {
  if (!lines[at].includes("|") || !TABLE_RULE.test(lines[at + 1] ?? "")) return;
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const content = (cell) => inline(cell.trim().replaceAll("\\|", "|"));
  const row = (tag, line) => element("tr", cells(line).map((cell) => element(tag, content(cell))));
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  return { end, node: element("table", row("th", lines[at]), lines.slice(at + 2, end).map((line) => row("td", line))) };
}

function inline(text, depth = 0) {
  if (depth > MAX_NESTING) return [text];
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    parts.push(text.slice(end, match.index), span(match.groups, (inner) => inline(inner, depth + 1)));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)].filter(Boolean);
}

function span({ escaped, code, label, address, both, strong, emphasis, deleted }, inner) {
  if (code) return element("code", code);
  if (label) return Object.assign(element("a", inner(label)), { href: address, target: "_blank", rel: "noreferrer" });
  if (both) return element("strong", element("em", inner(both)));
  if (strong) return element("strong", inner(strong));
  if (emphasis) return element("em", inner(emphasis));
  return deleted ? element("del", inner(deleted)) : escaped;
}

async function copyCode(button) {
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // A browser gives no clipboard to a page that comes from another host without TLS.
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
