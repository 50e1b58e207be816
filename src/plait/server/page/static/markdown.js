// Markdown's blocks as DOM nodes. HTML in the text stays text.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

// Shows a text that grows. Only its last blocks are built again, so earlier ones keep their selection and scroll.
export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #settledLines = 0;
  #unsettled = [];

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    const found = blocks(text.split(/\r?\n/), this.#settledLines, 0);
    for (const block of this.#unsettled) block.node.remove();
    for (const block of found) this.node.append(block.node);
    // Two, because an unfinished last line ("2") can turn out to belong to the block before it ("2. item").
    this.#unsettled = found.slice(-2);
    this.#settledLines = this.#unsettled[0]?.start ?? 0;
  }
}

// Each reader takes the lines and where to start, and returns {node, end}, or nothing if the block is not its kind.
function blocks(lines, start, depth) {
  const readers = depth < MAX_DEPTH ? [code, heading, rule, quote, list, table, paragraph] : [paragraph];
  const found = [];
  while ((start = skip(lines, start, isBlank)) < lines.length) {
    let block;
    for (const read of readers) block ??= read(lines, start, depth);
    found.push({ node: block.node, start });
    start = block.end;
  }
  return found;
}

const nested = (lines, depth) => blocks(lines, 0, depth + 1).map((block) => block.node);
const isBlank = (line) => !line.trim();
const indent = (line) => line.match(/^ */)[0].length;
const outdent = (line, width) => line.slice(Math.min(width, indent(line)));
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

function skip(lines, index, accepts) {
  while (index < lines.length && accepts(lines[index], index)) index++;
  return index;
}

function code(lines, start) {
  const [, margin, fence, language] = lines[start].match(FENCE) ?? [];
  if (!fence) return null;
  const closes = (line) => indent(line) < margin.length + 4 && line.includes(fence) && /^(`+|~+)$/.test(line.trim());
  const end = skip(lines, start + 1, (line) => !closes(line));
  const text = lines.slice(start + 1, end).map((line) => outdent(line, margin.length)).join("\n");
  const caption = element("figcaption", {}, [element("span", {}, [language]), copyButton(() => text)]);
  const body = element("pre", { tabIndex: 0 }, [element("code", {}, [text])]);
  return { node: element("figure", { className: "code" }, [caption, body]), end: end + 1 };
}

function heading(lines, start) {
  const match = lines[start].match(HEADING);
  return match && { node: element(`h${match[1].length}`, { dir: "auto" }, inline(match[2])), end: start + 1 };
}

function rule(lines, start) {
  return RULE.test(lines[start]) ? { node: element("hr"), end: start + 1 } : null;
}

function quote(lines, start, depth) {
  const end = skip(lines, start, (line) => QUOTE.test(line));
  if (end === start) return null;
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", {}, nested(inner, depth)), end };
}

function list(lines, start, depth) {
  const first = lines[start].match(ITEM);
  if (!first) return null;
  const node = first[2] ? element("ol", { start: Number(first[2]) }) : element("ul");
  let end = start;
  while (end < lines.length && !RULE.test(lines[end])) {
    const item = lines[end].match(ITEM);
    if (!item || Boolean(item[2]) !== Boolean(first[2])) break;
    const [marker, margin] = item;
    const next = skip(lines, end + 1, (line) => isBlank(line) || indent(line) >= margin.length + 2);
    const rest = lines.slice(end + 1, next).map((line) => outdent(line, marker.length));
    node.append(element("li", {}, nested([lines[end].slice(marker.length), ...rest], depth)));
    end = next;
  }
  return { node, end };
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, start) {
  const [head, divider = ""] = lines.slice(start, start + 2);
  return head.includes("|") && divider.includes("|") && cells(divider).every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, start) {
  if (!startsTable(lines, start)) return null;
  const side = (divider) => (!divider.endsWith(":") ? "" : divider.startsWith(":") ? "center" : "right");
  const sides = cells(lines[start + 1]).map(side);
  const row = (line, tag) =>
    element("tr", {}, cells(line).map((cell, at) => element(tag, { className: sides[at] ?? "" }, inline(cell))));
  const end = skip(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", {}, [row(lines[start], "th")]);
  const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row(line, "td")));
  return { node: element("div", { className: "table" }, [element("table", {}, [head, body])]), end };
}

function paragraph(lines, start) {
  const continues = (line, index) => !isBlank(line) && !startsBlock(line) && !startsTable(lines, index);
  const end = skip(lines, start + 1, continues);
  return { node: element("p", { dir: "auto" }, inline(lines.slice(start, end).join("\n").trim())), end };
}
