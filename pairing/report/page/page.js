// Names from a run reach the page through textContent only. Plots, which read markup, get numbers and our own words.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;
const STATES = {
  waiting: ["…", "Nothing compared yet"],
  running: ["▶", "No mismatch so far"],
  training: ["▶", "Training"],
  stalled: ["‖", "Stalled"],
  lost: ["?", "Coordinator lost"],
  killed: ["?", "Killed"],
  match: ["✓", "No fault seen"],
  finished: ["■", "Finished"],
  faulty: ["✕", "Faulty"],
  diverged: ["≠", "Diverged"],
  inconclusive: ["?", "Inconclusive"],
  "not-comparable": ["∅", "Not comparable"],
  "workload-failed": ["!", "Workload failed"],
};
const SILENT = ["waiting", "stalled", "lost", "killed", "inconclusive"];

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const count = (number) => number.toLocaleString("en");
const clock = (seconds) => new Date(seconds * 1000).toLocaleString();
const range = (length) => Array.from({ length }, (_, index) => index);
const report = byId("report") && JSON.parse(byId("report").textContent);
let latest = report;
let drawn = "";

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.textContent = text;
  made.append(...children);
  return made;
}

function write(texts) {
  for (const [id, text] of Object.entries(texts)) {
    byId(id).textContent = text;
    if (byId(id).classList.contains("notice")) byId(id).hidden = !text;
  }
}

function showStatus(status, view) {
  const [sign, words] = STATES[status];
  document.body.dataset.status = status;
  document.body.classList.toggle("silent", SILENT.includes(status));
  document.title = `${words} · ${view.host} · Pairing`;
  write({ sign, status: words, host: view.host, action: view.action, reason: view.reason });
}

function showText(view) {
  showStatus(view.status, view);
  document.body.classList.remove("stale");
  write({
    freshness: `${report ? "Report made" : view.ended ? "Ended; as of" : "Live,"} ${clock(view.time)}`,
    warning: SILENT.includes(view.status) ? "" : view.warning,
    warnings: view.warnings.join("\n"),
    injected: view.injected.length ? `Injected faults: a drill, not evidence about this hardware. ${view.injected.join(" ; ").slice(0, 400)}` : "",
    "progress-text": view.progress.text,
    mode: view.mode,
    tensors: `${count(view.compared.tensors)} tensors`,
    elements: `${count(view.compared.elements)} elements`,
    mismatched: view.compared.tensors || view.first ? count(view.mismatched) : "–",
    first: view.first ? `First at ${view.first}` : "",
    "heat-title": view.isolated ? "Mismatches by layer and step" : "Each step's first mismatch, by layer",
    "ranks-title": view.isolated ? "Mismatches by rank" : "First mismatches by rank",
  });
  byId("progress").hidden = view.progress.share === null;
  byId("progress").value = view.progress.share ?? 0;
  byId("nodes").replaceChildren(...view.nodes.map((node) => {
    const devices = element("small", node.devices.length > 2 ? `${node.devices.length} devices` : node.devices.join("; "));
    devices.title = node.devices.join("\n");
    const title = element("h2", node.name + (node.is_culprit ? " · culprit" : ""));
    const card = element("div", "", title, element("b", node.host), devices, element("small", node.state));
    card.className = `card ${node.role} ${node.is_culprit ? "culprit" : ""}`;
    return card;
  }));
  for (const id of ["facts", "recent"]) {
    byId(id).replaceChildren(...view[id].map((row) => element("tr", "", ...row.map((cell) => element("td", cell)))));
  }
  for (const [id, choices] of [["rank", view.ranks.map(([rank]) => rank)], ["phase", view.phases]]) {
    if (byId(id).length !== choices.length + 1) {
      byId(id).replaceChildren(new Option("all", ""), ...choices.map((choice) => new Option(choice)));
    }
  }
}

function plot(id, traces, { empty, x = {}, y = {}, ...layout }) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
  const note = { text: empty, xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false, font: { size: 13 } };
  Plotly.react(id, traces, {
    margin: { l: 10, r: 10, t: 12, b: 10 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("quiet"), family: "system-ui, sans-serif", size: 11 },
    showlegend: traces.some((trace) => trace.name),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    annotations: empty ? [note] : [],
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, ...y, visible: !empty || id === "heat" },
    uirevision: id,
    ...layout,
  }, { displayModeBar: false, responsive: true });
}

// A log axis with at most five ticks, all at powers of ten.
function decades(values) {
  const powers = values.filter((value) => typeof value === "number" && value > 0).map(Math.log10);
  const [low, high] = powers.length ? [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1] : [0, 1];
  const margin = (high - low) / 20;
  return { type: "log", tickformat: ".0e", range: [low - margin, high + margin], dtick: Math.ceil((high - low) / 4) };
}

function showPlots(view) {
  const steps = range(view.buckets).map((bucket) => bucket * view.width);
  const title = view.width > 1 ? `step (${count(view.width)} to a point)` : "step";
  const last = Math.max(view.buckets, 2) * view.width;
  const overSteps = { title: { text: title, standoff: 4 }, range: [-view.width / 2 - last / 100, last * 1.01], tickformat: ",d", dtick: last < 10 ? 1 : undefined };
  const nothing = view.compared.tensors ? (view.mismatched ? "Not measured in this mode" : "No mismatch") : "Nothing compared yet";

  const filter = `${byId("rank").value}/${byId("phase").value}`;
  const cells = report ? report.heat_maps[filter] ?? [] : view.heat;
  const rows = cells.reduce((most, [row]) => Math.max(most, row), view.layers) + 1;
  const z = range(rows).map(() => steps.map(() => null));
  for (const [row, bucket, mismatches] of cells) z[row][bucket] = mismatches;
  const ticks = range(rows).filter((row) => !row || (row - 1) % Math.ceil(rows / 11) === 0 && (rows <= 11 || row > 1));
  const ring = { symbol: "circle-open", size: 16, color: colour("text"), line: { width: 1.5 } };
  const lone = cells.length <= 12 && (view.buckets > 60 || rows > 20) ? cells : []; // One cell of thousands needs a ring.
  plot("heat", [
    {
      type: "heatmap", z, x0: 0, dx: view.width, y0: -1, dy: 1, zmin: 0, zmax: cells.reduce((most, cell) => Math.max(most, cell[2]), 2), hoverongaps: false, showscale: cells.length > 0,
      xgap: view.buckets > 100 ? 0 : 1, ygap: rows > 40 ? 0 : 1,
      colorscale: [[0, colour("heat-low")], [1, colour("heat-high")]],
      colorbar: { thickness: 8, outlinewidth: 0, tickformat: "~s", dtick: Math.ceil(cells.reduce((most, cell) => Math.max(most, cell[2]), 1) / 4) },
      hovertemplate: "step %{x}, layer %{y}: %{z}<extra></extra>",
    },
    { x: lone.map((cell) => cell[1] * view.width), y: lone.map((cell) => cell[0] - 1), mode: "markers", marker: ring, hoverinfo: "skip", cliponaxis: false },
  ], {
    empty: cells.length ? "" : view.mismatched ? "None here" : nothing,
    plot_bgcolor: colour("field"),
    x: { ...overSteps, showgrid: false },
    y: { title: { text: "layer", standoff: 4 }, showgrid: false, range: [-1.5, rows - 1.5], tickvals: ticks.map((row) => row - 1), ticktext: ticks.map((row) => row ? String(row - 1) : "other") },
  });

  const totals = view.ranks.map(([, total]) => total);
  plot("ranks", [{
    type: "bar", x: view.ranks.map(([rank]) => rank), y: totals, marker: { color: colour("suspect") },
    text: view.mismatched && totals.length <= 16 ? totals.map(count) : undefined, textposition: "outside", cliponaxis: false,
    hovertemplate: "rank %{x}: %{y}<extra></extra>",
  }], { empty: totals.some(Boolean) ? "" : nothing, x: { title: { text: "rank", standoff: 4 }, type: "category" }, y: { rangemode: "tozero", tickformat: "~s" } });

  const line = (name, style) => {
    const values = view.lines[name] ?? [];
    const finite = values.filter((value) => typeof value === "number");
    const broken = steps.filter((_, bucket) => values[bucket] === "not finite");
    const top = finite.some(Boolean) ? Math.max(...finite) : 1;
    return [
      { x: steps, y: values.map((value) => typeof value === "number" ? value : null), connectgaps: true, hovertemplate: "step %{x}: %{y:.4g}<extra></extra>", ...style },
      ...(broken.length ? [{ x: broken, y: broken.map(() => top), mode: "markers", name: "not finite", marker: { symbol: "x", size: 8, color: colour("text") } }] : []),
    ];
  };
  for (const name of ["frequency", "severity", "noise_to_signal", "drift"]) {
    const values = view.lines[name];
    if (name === "noise_to_signal" || name === "drift") byId(name).parentElement.hidden = !values;
    if (byId(name).parentElement.hidden) continue;
    const style = { mode: name === "drift" ? "lines+markers" : "markers", marker: { size: 6, color: colour("suspect") }, line: { color: colour("suspect") } };
    plot(name, line(name, style), { empty: values?.some(Boolean) ? "" : values ? "Exactly 0" : nothing, x: overSteps, y: decades(values ?? []) });
  }
  plot("loss", view.nodes.flatMap((node) => line(`${node.role}_loss`, {
    name: node.name, mode: view.buckets < 4 ? "lines+markers" : "lines",
    line: { color: colour(node.role), ...(node.role === "suspect" ? { width: 2, dash: "5px,4px" } : { width: 5 }) },
    opacity: node.role === "suspect" ? 1 : 0.5,
  })), { empty: view.lines.reference_loss ? "" : "No loss yet", x: overSteps });

  const fields = Object.fromEntries(view.bit_fields);
  const highest = Math.max(15, ...view.flips.map(([bit]) => bit | 15));
  plot("flips", view.flips.length ? ["0→1", "1→0"].map((direction, index) => {
    const flips = view.flips.filter((flip) => flip[1] === direction);
    return {
      type: "bar", name: direction, width: 0.8, x: flips.map((flip) => flip[0]), y: flips.map((flip) => flip[2]),
      customdata: flips.map((flip) => fields[flip[0]]), hovertemplate: "bit %{x} (%{customdata}): %{y}<extra></extra>",
      marker: { color: colour(index ? "reference" : "suspect"), pattern: { shape: index ? "/" : "", fillmode: "overlay" } },
    };
  }) : [], { empty: view.flips.length ? "" : nothing, barmode: "stack", x: { title: { text: "bit (0 is the lowest)", standoff: 4 }, range: [highest + 0.5, -0.5] }, y: { tickformat: "~s" } });
}

function show(view) {
  showText(view);
  const state = JSON.stringify([view.compared, view.buckets, view.lines, view.heat, byId("rank").value, byId("phase").value, colour("card")]);
  if (state !== drawn) showPlots(view);
  drawn = state;
}

// A finding stands when the coordinator goes. A clean run so far does not.
function showLost() {
  const view = latest ?? { host: "" };
  const reason = `No answer from the coordinator${latest ? ` since ${clock(view.time)}` : ""}. What is below is old, and clears nothing.`;
  if (["faulty", "diverged"].includes(view.status)) write({ warning: reason });
  else showStatus("lost", { host: view.host, action: "Read the result with pairing status RUN_DIR", reason });
  write({ freshness: "Not live" });
  document.body.classList.add("stale");
}

async function refresh() {
  if (report) return show(report);
  try {
    const query = new URLSearchParams({ rank: byId("rank").value, phase: byId("phase").value });
    const address = new URL(`view?${query}`, location.origin + location.pathname);
    latest = await (await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  } catch {
    return latest?.ended || showLost();
  }
  show(latest);
}

async function poll() {
  await refresh();
  if (!report && !latest?.ended) setTimeout(poll, POLL_MS);
}

for (const id of ["rank", "phase"]) byId(id).addEventListener("change", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => latest && show(latest));
poll();
