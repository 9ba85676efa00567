// What all plots share, and a campaign's bars. Plotly reads markup, so it gets only numbers, our own words and escaped names.
"use strict";

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const escaped = (text) => element("div", {}, String(text)).innerHTML;
const axisTitle = (text) => ({ text, standoff: 6 });

const unpacked = (text) => {
  const packed = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate")));
};

// Plotly takes seconds to start on a busy machine, so the text is on the screen first.
let plotlyLoaded = null;

async function loadPlotly() {
  if (document.readyState === "loading") await new Promise((then) => addEventListener("DOMContentLoaded", then));
  if (!document.hidden) await new Promise((then) => requestAnimationFrame(() => setTimeout(then, 0)));
  if (byId("plotly")) return document.head.append(element("script", {}, await unpacked(byId("plotly").textContent).text()));
  await new Promise((onload, onerror) => document.head.append(Object.assign(element("script", { src: "plotly.js" }), { onload, onerror })));
}

function hasPlotly() {
  plotlyLoaded ??= loadPlotly().then(() => true, () => { plotlyLoaded = null; });
  return plotlyLoaded;
}

// By plot, the ranges that the reader has chosen. Plotly would drop them as the axes grow.
const zooms = new Map();

function keepZoom(id, drawAgain) {
  byId(id).removeAllListeners("plotly_relayout").on("plotly_relayout", (changes) => {
    for (const axis of ["xaxis", "yaxis"]) {
      const range = [0, 1].map((end) => changes[`${axis}.range[${end}]`] ?? byId(id).layout[axis].range[end]);
      if (Object.keys(changes).some((name) => name.startsWith(`${axis}.range[`))) zooms.set(id, { ...zooms.get(id), [axis]: { range } });
    }
  });
  byId(id).removeAllListeners("plotly_doubleclick").on("plotly_doubleclick", () => zooms.delete(id) && drawAgain());
}

// A count has no fractions.
function wholeNumbers(title, most) {
  return { title: axisTitle(title), tickformat: ",d", dtick: most < 6 ? 1 : undefined, nticks: 6, range: [0, most * 1.15] };
}

function panelOf(id) {
  if (!byId(id)) {
    const parts = [element("h2", {}), element("p", { class: "caption" }), element("div", { id, class: "plot" })];
    byId("plots").append(element("section", { class: "card" }, parts));
  }
  return byId(id).parentElement;
}

// Draws these, and hides every other: a plot with nothing to show has no panel.
function showPlots(plots) {
  const shown = plots.map((plot) => panelOf(plot.id));
  for (const each of byId("plots").children) each.hidden = !shown.includes(each);
  for (const { id, title, caption: words, traces, x, y, height, ...layout } of plots) {
    update(panelOf(id).querySelector("h2"), title);
    update(panelOf(id).querySelector(".caption"), words);
    if (height) byId(id).style.height = `${height}px`;
    const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
    Plotly.react(id, traces, {
      margin: { l: 10, r: 10, t: 12, b: 10 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: colour("quiet"), family: "system-ui, sans-serif", size: 11 },
      showlegend: traces.some((trace) => trace.name),
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal", uirevision: id },
      xaxis: { ...axis, ...x, ...zooms.get(id)?.xaxis },
      yaxis: { ...axis, ...y, ...zooms.get(id)?.yaxis },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      ...layout,
    }, { displayModeBar: false, responsive: true, doubleClick: false });
    keepZoom(id, () => showPlots(plots));
    if (byId(id)._fullLayout.width !== byId(id).clientWidth) Plotly.Plots.resize(id); // A new panel narrows the others.
  }
}

function stackedBars({ id, title, caption: words, x, y, names, series }) {
  const traces = Object.entries(series).map(([name, values], index) => ({
    type: "bar", orientation: "h", name, x: values, y: names.map(escaped), marker: { color: colour(`outcome-${index}`) },
  }));
  const most = Math.max(...names.map((_, row) => traces.reduce((sum, trace) => sum + trace.x[row], 0)));
  const legend = { orientation: "h", xref: "container", yref: "container", x: 0, y: 1, yanchor: "top", traceorder: "normal" };
  const rows = { title: axisTitle(y), type: "category", autorange: "reversed" };
  return { id, title, caption: words, traces, barmode: "stack", height: 150 + 22 * names.length, legend, x: wholeNumbers(x, most), y: rows };
}
