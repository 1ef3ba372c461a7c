// The Markdown that models write. markdown-it parses it, and these rules say where it differs from CommonMark.
//
// Models write paths, code and formulas in plain text too, and CommonMark would take characters out of those. So a mark
// that may be part of the text stays in it: a stray asterisk does less harm than a wrong path.

const parser = markdownit().disable(["reference", "lheading", "autolink", "entity", "newline"]);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

// Emphasis

// Chinese, Japanese and Korean put no space around emphasis, so their letters do not count here.
const LETTER = /(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}])[\p{L}\p{N}]/u;
const REACH = 200; // How many characters beside a mark are looked at.

const isQuoted = (before, rest) => /["'-]/.test(before) && rest.startsWith(before); // As in `"*"` or `-*-`.

// Nothing opens in `/var/*/cache`, `f(x)**2`, `*.py`, `COUNT(*)` or `__init__`. A path can be bold, though.
function opensEmphasis(before, marks, rest) {
  if (LETTER.test(before) || /[/\\.)\]}^]/.test(before) || /^(\s|$)/.test(rest)) return false;
  if (marks === "**" && /^[/.][^\s*]*[^\s*/.]\*\*/.test(rest)) return true;
  return !isQuoted(before, rest) && !/^[/.,;)\]]/.test(rest) && !(marks === "__" && /^\w+__/.test(rest));
}

function closesEmphasis(before, marks, rest) {
  if (/[\s\\([^]/.test(before) || isQuoted(before, rest)) return false;
  const isBeforeLetter = LETTER.test(rest.charAt(0));
  if (marks.startsWith("**")) return !(isBeforeLetter && /[\w)]/.test(before)); // `x**2` closes nothing.
  return before !== "/" && !isBeforeLetter;
}

parser.inline.State = class extends parser.inline.State {
  scanDelims(start) {
    const { length } = super.scanDelims(start);
    const end = start + length;
    const rest = this.src.slice(end, Math.min(end + REACH, this.posMax));
    const run = [this.src[start - 1] ?? " ", this.src.slice(start, end), rest];
    return { length, can_open: opensEmphasis(...run), can_close: closesEmphasis(...run) };
  }
};

const WINDOWS_PATH = /[:.%]\\|\\[^*_`]|\\\*\.\w/;

// A backslash is dropped only before one of Markdown's own marks, and not in a word that looks like a Windows path.
parser.inline.ruler.at("escape", (state, silent) => {
  const { src, pos } = state;
  if (src[pos] !== "\\" || !/[*_`]/.test(src.charAt(pos + 1))) return false;
  const wordStart = src.slice(Math.max(0, pos - REACH), pos).split(/\s/).at(-1);
  const wordEnd = src.slice(pos, pos + REACH).split(/\s/)[0];
  if (!silent) state.pending += WINDOWS_PATH.test(wordStart + wordEnd) ? src.slice(pos, pos + 2) : src[pos + 1];
  state.pos += 2;
  return true;
});

// Code

const FENCE = /^(`{3,}|~{3,})([^`]*)$/;
const lineText = (state, line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);

// The code loses the indent that all its lines share with the first of its block, so that it keeps its shape.
function pushCode(state, opening, start, end, info) {
  let indent = state.sCount[opening];
  for (let line = start; line < end; line++) if (!state.isEmpty(line)) indent = Math.min(indent, state.sCount[line]);
  const content = state.getLines(start, end, indent, false);
  Object.assign(state.push("fence", "code", 0), { info, content, map: [opening, end] });
}

// Models nest fences of one length, so a fence that names a language opens an inner block. In a block of Markdown, so
// does a bare one that has text right under it, if the next fence is bare too. Models also indent a list item's fence
// but not its code, so only a fence ends the block. One that is indented much further is part of the code.
function readFence(state, start, last, silent) {
  const [, marks, info] = FENCE.exec(lineText(state, start)) ?? [];
  if (!marks || silent) return Boolean(marks);
  const languageAt = (line) => {
    const [, own, language] = FENCE.exec(lineText(state, line)) ?? [];
    return own?.startsWith(marks) && state.sCount[line] < state.sCount[start] + 4 ? language.trim() : null;
  };
  const fenceAfter = (line) => {
    do line++;
    while (line < last && languageAt(line) === null);
    return line;
  };
  const opensBare = (line) => {
    const next = fenceAfter(line);
    return /^(markdown|md)$/i.test(info.trim()) && next < last && !state.isEmpty(line + 1) && !languageAt(next);
  };
  let end = start;
  for (let depth = 1; depth && (end = fenceAfter(end)) < last; ) {
    depth += languageAt(end) || (depth === 1 && opensBare(end)) ? 1 : -1;
  }
  pushCode(state, start, start + 1, end, info);
  state.line = Math.min(end + 1, last);
  return true;
}

// Three marks are Python's prompt, and not a quotation.
function readPythonSession(state, start, last) {
  if (!lineText(state, start).startsWith(">>> ")) return false;
  const belongs = (line) => line < last && !state.isEmpty(line) && state.sCount[line] >= state.blkIndent;
  for (state.line = start + 1; belongs(state.line); ) state.line++;
  pushCode(state, start, start, state.line, "");
  return true;
}

parser.block.ruler.at("fence", readFence, { alt: ["paragraph", "blockquote", "list"] });
parser.block.ruler.before("blockquote", "python", readPythonSession);
