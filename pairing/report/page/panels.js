// The panels of pairing/report/panels.py, and a sweep's nodes by rounds.
"use strict";

const link = ({ text, href }) => element("a", { href }, text);
const caption = (text) => text && element("p", { class: "caption" }, prose(text));
const panel = (title, ...children) => element("section", { class: "card" }, element("h2", {}, title), ...children);

// With no header, each row is a label and a fact. On a phone, a cell carries its column's name.
function table({ id, title, rows, header = [], caption: words }) {
  const cell = (value, column) => header.length || column
    ? element("td", header.length && value ? { "data-column": header[column] } : {}, value.href ? link(value) : prose(value))
    : element("th", { scope: "row" }, value);
  const head = header.length > 0 && element("thead", {}, element("tr", {}, header.map((name) => element("th", { scope: "col" }, name))));
  const body = element("tbody", id ? { id } : {}, rows.map((row) => element("tr", {}, row.map(cell))));
  return panel(title, caption(words), element("table", { class: header.length ? "columns" : "facts" }, head, body));
}

function tile({ title, value, lines, share, style }) {
  const bar = share !== null && element("progress", { value: share, "aria-label": title });
  const small = lines.map((line) => element("small", {}, line));
  return element("div", { class: `card ${style}` }, element("h2", {}, title), element("b", {}, value), bar, small);
}

function output(text) {
  return text && panel("The end of the command's output", element("pre", {}, text));
}

function nodesByRounds({ last, width, nodes }) {
  const span = (kind, first, length, title) => length > 0 && element("i", {
    class: kind, title, style: `left:${100 * (first - 1) / last}%;width:${100 * Math.min(length, last - first + 1) / last}%`,
  });
  const row = (node) => {
    const said = `${count(node.compared)} rounds compared${node.marks.length ? `; ${node.marks[0][1]}` : ""}`;
    const bar = element("div", { class: "bar", role: "img", "aria-label": said },
      span("compared", 1, node.compared, `${count(node.compared)} rounds compared`),
      span("done", node.compared + 1, node.done - node.compared, "done, but not compared"),
      node.marks.map(([first, title]) => span("differs", first, width, title)));
    const links = node.links.flatMap((each) => [" ", link(each)]);
    return element("li", {}, element("b", {}, node.name), element("span", {}, node.state, links), bar);
  };
  const axis = element("div", { class: "axis" }, ["1", "round", count(last)].map((text) => element("span", {}, text)));
  const words = "Blue rounds gave the majority's digest, and striped ones did not. Grey ones were done, but not compared.";
  const list = element("ul", { tabindex: 0, "aria-label": "Nodes by rounds" }, element("li", {}, axis), nodes.map(row));
  return panel("Nodes by rounds", caption(words), list);
}
