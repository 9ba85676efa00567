// Builds elements, and brings the page up to date without disturbing a selection or the focus.
// Names from a run reach the page as text nodes only.
"use strict";

const byId = (id) => document.getElementById(id);
const range = (length) => Array.from({ length }, (_, index) => index);
const count = (number) => number.toLocaleString("en");
const clock = (seconds) => new Date(seconds * 1000).toLocaleString();

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat().filter(Boolean));
  return made;
}

// What stands between backticks is a command or a name.
const prose = (text) => (text ?? "").split(/`([^`]+)`/).map((part, index) => index % 2 ? element("code", {}, part) : part);

// Changes only the nodes that differ.
function update(parent, ...children) {
  const wanted = [...element("div", {}, ...children).childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old instanceof Text) updateText(old, next.data);
    else if (!old.isEqualNode(next)) updateElement(old, next);
  });
}

function updateElement(old, next) {
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) old.setAttribute(name, value);
  update(old, ...next.childNodes);
}

// Replaces the middle, so that a selection survives a count that goes up inside it.
function updateText(node, text) {
  const old = node.data;
  const most = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < most && old[start] === text[start]) start++;
  while (start + end < most && old.at(-1 - end) === text.at(-1 - end)) end++;
  if (old !== text) node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

function write(texts) {
  for (const [id, text] of Object.entries(texts)) {
    update(byId(id), prose(text));
    byId(id).hidden = !text;
  }
}
