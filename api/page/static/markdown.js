// An answer's Markdown, as DOM nodes. They are made from the parser's tokens and never from HTML. So HTML in an answer
// stays text, and since an image becomes a link, an answer can neither run nor load anything.

const indents = new WeakMap(); // How far each list's first item is indented.

function markdown(text) {
  const lines = text.split(/\r\n?|\n/);
  const root = element("div");
  for (const tokens of blocksOf(parser.parse(text, {}))) {
    const source = lines.slice(...tokens[0].map).join("\n");
    const holder = element("div");
    appendTokens(holder, tokens, lines);
    const block = losesText(holder.firstChild, source) ? element("p", source) : holder.firstChild;
    parentOf(block, root).append(block);
  }
  return [...root.childNodes];
}

function blocksOf(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

// A block that the parser has taken something out of is shown as it was written.
function losesText(block, source) {
  const lines = source.split("\n").map((line) => line.trim());
  const cells = (line) => line.replace(/^\||\|$/g, "").split(/(?<!\\)\|/).length;
  if (block.tagName === "TABLE" && lines.some((line) => cells(line) > cells(lines[0]))) return true;
  if (block.tagName === "P" && lines.some((line) => FENCE.test(line))) return true; // It would lose its line breaks.
  if (block.querySelector('a[href=""], a:empty')) return true; // `handlers[0]()` is no link.
  // What is nested too deeply is left out. Only the addresses of links and the numbers of items may be missing.
  const letters = (text) => text.match(/[\p{L}\p{N}]/gu)?.length ?? 0;
  const words = source.replace(/\]\((?:[^()]|\([^()]*\)){0,2000}\)|\b\d{1,9}[.)](?!\S)/g, "");
  return letters(block.textContent) < letters(words);
}

function appendTokens(root, tokens, lines) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting < 0) open.pop();
    else if (token.type === "inline") appendTokens(open.at(-1), token.children, lines);
    else if (token.nesting === 0) open.at(-1).append(leafOf(token));
    else {
      const made = containerOf(token);
      if (token.type.endsWith("list_open")) indents.set(made, lines[token.map[0]].search(/\S/));
      parentOf(made, open.at(-1)).append(made);
      open.push(made);
    }
  }
}

// Models indent an inner list by less than CommonMark asks. Any indent will do here.
function parentOf(made, parent) {
  const earlier = parent.lastChild;
  return indents.get(made) > indents.get(earlier) ? earlier.lastChild : parent;
}

function containerOf(token) {
  if (token.type === "link_open") return linkTo(token.attrGet("href"));
  if (token.type === "heading_open") return element(`h${Math.min(6, Number(token.tag[1]) + 2)}`);
  const made = element(token.tag);
  if (token.type === "list_item_open" && token.info) made.value = token.info; // The model's own number.
  return made;
}

function leafOf(token) {
  switch (token.type) {
    case "fence":
    case "code_block": {
      const caption = element("figcaption", element("span", token.info.trim()), actionButton("Copy", "copyCode"));
      return element("figure", caption, element("pre", element("code", token.content)));
    }
    case "code_inline":
      return element("code", token.content);
    case "image":
      return linkTo(token.attrGet("src"), token.content || token.attrGet("src"));
    case "hr":
      return element("hr");
    default:
      return token.content;
  }
}

const linkTo = (href, ...label) => Object.assign(element("a", label), { href, target: "_blank", rel: "noreferrer" });
