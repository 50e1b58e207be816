// Markdown within a paragraph: code, emphasis and links, as DOM nodes.

import { element } from "./dom.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const MAX_OPEN_MARKS = 16;

// Every part has a bounded length or cannot fail late, so the time taken stays in step with the text.
const TOKEN = new RegExp(
  [
    // \( and \[ are left alone: from a model they are nearly always TeX.
    /\\(?<escaped>[\\`*_~|#<>!+.$-])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]+)>/,
    /(?<bare>https?:\/\/[^\s<>`]{0,2000}[\w/=#-])/,
    /(?<run>\*+|_+|~~)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

export function inline(text) {
  const nodes = [];
  const open = [];
  let position = 0;
  for (const match of text.matchAll(TOKEN)) {
    nodes.push(text.slice(position, match.index));
    position = match.index + match[0].length;
    const { escaped, code, label, target, bracketed, bare, run } = match.groups;
    const address = bracketed ?? bare;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, [code.replace(/^ (.+) $/, "$1")]));
    // An image becomes a link too: loading it would tell another host what the model wrote.
    else if (target) nodes.push(link(target, label ? inline(label) : [target]) ?? match[0]);
    else if (address) nodes.push(link(address, [address]) ?? match[0]);
    else emphasis(run, text[match.index - 1] ?? " ", text[position] ?? " ", nodes, open);
  }
  nodes.push(text.slice(position));
  return nodes;
}

function link(address, children) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!SAFE_SCHEMES.includes(url.protocol)) return null;
  // A label that holds an address would put one link inside another.
  const label = children.map((child) => (child.tagName === "A" ? child.textContent : child));
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, label);
}

// Closes what this run of marks can close, and leaves the rest as text. `open` indexes the runs waiting in `nodes`.
function emphasis(run, before, after, nodes, open) {
  const mark = run[0];
  const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
  // snake_case and 2*3*4 are not emphasis.
  const isInert = (mark === "_" && isWord(before) && isWord(after)) || /^\d\*+\d$/.test(before + run + after);
  while (run && !isInert && /\S/.test(before)) {
    const depth = open.findLastIndex((index) => nodes[index][0] === mark);
    if (depth < 0) break;
    const index = open[depth];
    const width = Math.min(2, run.length, nodes[index].length);
    const tag = mark === "~" ? "del" : width === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(index + 1)));
    nodes[index] = nodes[index].slice(width);
    open.length = nodes[index] ? depth + 1 : depth;
    run = run.slice(width);
  }
  const opens = run && run.length <= 3 && !isInert && /\S/.test(after) && !(mark === "_" && isWord(before));
  if (opens && open.length < MAX_OPEN_MARKS) open.push(nodes.length);
  nodes.push(run);
}
