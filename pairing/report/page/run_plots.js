// The plots of one run. Its steps come in buckets, each with the worst of its steps.
"use strict";

const COUNTED = {
  mismatches: ["Mismatches", "Each cell counts wrong tensors. Each was overwritten, so each is an error of its own."],
  firsts: ["First mismatches", "Only each step's first wrong tensor counts, since the later ones follow from it."],
  alarms: ["Alarms", "Each cell counts wrong computations that were traced to a rank and a site. Other alarms are only listed above."],
};
const FIGURES = {
  frequency: ["Mismatch frequency", "The share of a step's compared elements that were wrong.", "wrong ÷ compared"],
  severity: ["Mismatch severity", "The mean relative error of the wrong elements, in a step's worst tensor. That of a NaN is not finite.", "error ÷ value"],
  noise_to_signal: ["Gradient noise-to-signal", "The size of the gradient's error against its own. The highest is the run's worst-case noise-to-signal (wcnts).", "error ÷ gradient"],
  drift: ["Parameter drift", "The distance between the two sides' weights. It is known only at the marked steps.", "distance"],
};
const SPREAD = "Of the gradients or weights that were measured, the share of elements that were wrong. One wrong value can spread to nearly all.";

const stepsOf = (plots) => range(plots.buckets).map((bucket) => bucket * plots.width);

function stepLabels(plots) {
  const last = (first) => Math.min(first + plots.width - 1, plots.last_step);
  return stepsOf(plots).map((first) => last(first) > first ? `steps ${count(first)} to ${count(last(first))}` : `step ${count(first)}`);
}

function stepAxis({ width, buckets }) {
  const last = Math.max(buckets, 2) * width;
  const title = axisTitle(width > 1 ? `step (${count(width)} to a point)` : "step");
  return { title, range: [-width / 2 - last / 100, last * 1.01], tickformat: ",d", dtick: last < 10 ? 1 : undefined };
}

// Adds up the ranks and phases that the filters let through: by cell, and by rank.
function filtered(plots, counts) {
  const { heat: { keys, rows }, buckets } = plots;
  const z = range(rows).map(() => Array(buckets).fill(null));
  const byRank = Array(plots.ranks).fill(0);
  const allows = (id, value) => ["", String(value)].includes(byId(id).value);
  keys.forEach(([rank, phase], index) => {
    if (!allows("phase", phase)) return;
    const isShown = allows("rank", rank);
    counts.subarray(index * rows * buckets, (index + 1) * rows * buckets).forEach((found, cell) => {
      byRank[rank] += found;
      if (found && isShown) z[Math.floor(cell / buckets)][cell % buckets] += found;
    });
  });
  return { z, byRank };
}

function heatMap(plots, z) {
  const [noun, words] = COUNTED[plots.counts];
  const cells = z.flatMap((row, layer) => row.flatMap((found, bucket) => found ? [[layer - 1, bucket, found]] : []));
  const most = cells.reduce((highest, cell) => Math.max(highest, cell[2]), 1);
  const layers = z.map((_, row) => row ? `layer ${row - 1}` : "outside the layers");
  const ticks = range(z.length).filter((row) => !row || (row - 1) % Math.ceil(z.length / 11) === 0 && (z.length <= 11 || row > 1));
  const ringed = cells.length <= 12 && (plots.buckets > 60 || z.length > 20) ? cells : []; // One cell of thousands needs a ring.
  const [x, labels] = [stepAxis(plots), stepLabels(plots)];
  const isApart = plots.apart_since !== null;
  const apart = { x0: (Math.floor(plots.apart_since / plots.width) + 0.5) * plots.width, x1: x.range[1] };
  const note = (text, at) => ({ text, yref: "paper", y: 0.5, showarrow: false, font: { size: 13 }, ...at });
  return {
    id: "heat",
    title: `${noun} by layer and step`,
    caption: isApart ? `After step ${count(plots.apart_since)} the weights differ, so everything does, and new faults cannot be told apart.` : words,
    traces: [{
      type: "heatmap", z, x0: 0, dx: plots.width, y0: -1, dy: 1, zmin: 0, zmax: most, hoverongaps: false, showscale: most > 1,
      xgap: plots.buckets > 100 ? 0 : 1, ygap: z.length > 40 ? 0 : 1,
      colorscale: [[0, colour("heat-low")], [1, colour("heat-high")]],
      colorbar: { thickness: 8, outlinewidth: 0, tickformat: ",d", dtick: Math.ceil(most / 4) },
      text: z.map((row, layer) => row.map((found, bucket) => found && `${labels[bucket]}, ${layers[layer]}: ${count(found)}`)),
      hovertemplate: "%{text}<extra></extra>",
    }, {
      x: ringed.map((cell) => cell[1] * plots.width), y: ringed.map((cell) => cell[0]), mode: "markers", hoverinfo: "skip",
      marker: { symbol: "circle-open", size: 16, color: colour("text"), line: { width: 1.5 } }, cliponaxis: false,
    }],
    shapes: isApart ? [{ type: "rect", ...apart, yref: "paper", y0: 0, y1: 1, fillcolor: colour("quiet"), opacity: 0.3, line: { width: 0 } }] : [],
    annotations: [
      !cells.length && note("None for this rank and phase", { xref: "paper", x: 0.5, y: 0.9 }),
      isApart && plots.last_step > plots.apart_since && note("the sides have drifted apart", { x: (apart.x0 + apart.x1) / 2 }),
    ].filter(Boolean),
    plot_bgcolor: colour("field"),
    x: { ...x, showgrid: false },
    y: {
      title: axisTitle("layer"), showgrid: false, range: [-1.5, z.length - 1.5],
      tickvals: ticks.map((row) => row - 1), ticktext: ticks.map((row) => row ? String(row - 1) : "other"),
    },
  };
}

function barsByRank(plots, totals) {
  const [noun] = COUNTED[plots.counts];
  return {
    id: "ranks", title: `${noun} by rank`, caption: "The same counts, over all layers and steps.",
    traces: [{
      type: "bar", x: range(totals.length), y: totals, marker: { color: colour("suspect") }, cliponaxis: false,
      text: totals.length <= 16 ? totals.map(count) : undefined, textposition: "outside", hovertemplate: "rank %{x}: %{y:,d}<extra></extra>",
    }],
    x: { title: axisTitle("rank"), type: "category" }, y: wholeNumbers(noun.toLowerCase(), Math.max(1, ...totals)),
  };
}

// What has no place on an axis is drawn in a strip of its own, above or below it.
function withStrips(plots, plot, strips) {
  const [steps, labels] = [stepsOf(plots), stepLabels(plots)];
  const domain = [0, 1];
  for (const { label, buckets, isAbove } of strips.filter((strip) => strip.buckets.length)) {
    const number = isAbove ? 2 : 3;
    domain[Number(isAbove)] = isAbove ? 0.84 : 0.16;
    plot[`yaxis${number}`] = { domain: isAbove ? [0.9, 1] : [0, 0.1], tickvals: [0], ticktext: [label], zeroline: false, automargin: true, gridcolor: colour("line") };
    plot.traces.push({
      yaxis: `y${number}`, x: buckets.map((bucket) => steps[bucket]), y: buckets.map(() => 0), mode: "markers",
      text: buckets.map((bucket) => `${labels[bucket]}: ${label}`), hovertemplate: "%{text}<extra></extra>",
      marker: { symbol: isAbove ? "x" : "circle", size: isAbove ? 8 : 4, color: colour(isAbove ? "text" : "quiet") }, showlegend: false,
    });
  }
  const used = plot.traces.map((trace) => trace.yaxis);
  return { ...plot, x: { ...stepAxis(plots), anchor: used.includes("y3") ? "y3" : "y" }, y: { ...plot.y, domain } };
}

const bucketsWith = (values, wanted) => range(values.length).filter((bucket) => values[bucket] === wanted);

function points(plots, values, style) {
  const hovertemplate = `%{text}: %{y:.4g}${plots.width > 1 ? " at worst" : ""}<extra></extra>`;
  return { x: stepsOf(plots), y: values.map((value) => typeof value === "number" ? value : null), text: stepLabels(plots), hovertemplate, ...style };
}

// On a log axis with at most five ticks. No line joins the points, since nothing is known between them.
function figure(plots, id) {
  const [values, [title, words, unit]] = [plots.lines[id], FIGURES[id]];
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const scale = powers.length
    ? { type: "log", tickformat: ".0e", range: [low - (high - low) / 20, high + (high - low) / 20], dtick: Math.ceil((high - low) / 4) }
    : { showticklabels: false, showgrid: false };
  const traces = [points(plots, values.map((value) => value || null), { mode: "markers", marker: { size: 7, color: colour("suspect") } })];
  return withStrips(plots, { id, title, caption: id === "frequency" && !plots.isolates_errors ? SPREAD : words, traces, y: { title: axisTitle(unit), ...scale } }, [
    { label: "not finite", buckets: bucketsWith(values, "not finite"), isAbove: true },
    { label: "0", buckets: bucketsWith(values, 0), isAbove: false },
  ]);
}

function losses(plots) {
  const sides = Object.entries(plots.sides).filter(([role]) => plots.lines[`${role}_loss`]);
  const traces = sides.map(([role, name]) => points(plots, plots.lines[`${role}_loss`], {
    name: sides.length > 1 ? name : undefined, mode: plots.buckets < 4 ? "lines+markers" : "lines", opacity: role === "suspect" ? 1 : 0.6,
    line: { color: colour(role), ...(role === "suspect" ? { width: 2, dash: "5px,4px" } : { width: 4 }) },
  }));
  const buckets = sides.flatMap(([role]) => bucketsWith(plots.lines[`${role}_loss`], "not finite"));
  const words = sides.length > 1 ? "Each side's training loss. A small error does not show here." : "The training loss.";
  const plot = { id: "loss", title: "Loss", caption: words, traces, y: { title: axisTitle("loss") } };
  return sides.length > 0 && withStrips(plots, plot, [{ label: "not finite", buckets, isAbove: true }]);
}

function flippedBits({ flips, flips_are: whose }) {
  const traces = ["0→1", "1→0"].map((name, index) => {
    const own = flips.filter(([, , direction]) => direction === name);
    return {
      type: "bar", name, width: 0.8, x: own.map(([bit]) => bit), y: own.map((flip) => flip[3]),
      customdata: own.map(([, field]) => field), hovertemplate: "bit %{x} (%{customdata}): %{y:,d}<extra></extra>",
      marker: { color: colour(index ? "reference" : "suspect"), pattern: { shape: index ? "/" : "", fillmode: "overlay" } },
    };
  });
  const total = (bit) => flips.reduce((sum, flip) => sum + (flip[0] === bit ? flip[3] : 0), 0);
  return {
    id: "flips", title: "Flipped bits", caption: `Which bits changed, ${whose}.`, traces, barmode: "stack",
    x: { title: axisTitle("bit (0 is the lowest)"), range: [Math.max(...flips.map(([bit]) => bit | 15)) + 0.5, -0.5] },
    y: wholeNumbers("flips", Math.max(...flips.map(([bit]) => total(bit)))),
  };
}

async function plotsOfRun(plots) {
  const { z, byRank } = plots.heat ? filtered(plots, new Uint32Array(await unpacked(plots.heat.counts).arrayBuffer())) : {};
  return [
    z && heatMap(plots, z),
    z && plots.ranks > 1 && barsByRank(plots, byRank),
    ...Object.keys(FIGURES).map((id) => plots.lines[id]?.some(Boolean) && figure(plots, id)),
    plots.flips.length > 0 && flippedBits(plots),
    losses(plots),
  ].filter(Boolean);
}
