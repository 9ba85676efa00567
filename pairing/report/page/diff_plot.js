// A diff's ratios by layer. Each point is one site, in its worst step.
"use strict";

const LOWEST_RATIO = 0.01;
const PASS_STYLES = { forward: ["circle", "reference"], backward: ["diamond", "suspect"], update: ["square", "quiet"] };

function ratiosByLayer({ passes, limits: [rounding, bug] }) {
  const all = Object.values(passes).flat();
  const last = all.reduce((highest, [layer]) => Math.max(highest, layer ?? -1), -1);
  const top = all.reduce((highest, [, ratio]) => ratio < 1e30 ? Math.max(highest, 3 * ratio) : highest, 10 * bug);
  const traces = Object.entries(passes).map(([name, sites], index) => ({
    name, mode: "markers", cliponaxis: false, hovertemplate: "%{text}<extra></extra>",
    x: sites.map(([layer]) => (layer ?? -1) + (index - 1) / 5),
    y: sites.map(([, ratio]) => Math.min(Math.max(ratio, LOWEST_RATIO), top)),
    text: sites.map(([, ratio, site]) => `${escaped(site)}: ${ratio < 1e30 ? Number(ratio.toPrecision(3)) : "infinite"}`),
    marker: { symbol: PASS_STYLES[name][0], color: colour(PASS_STYLES[name][1]), size: 8, opacity: 0.75 },
  }));
  const ticks = range(last + 2).map((row) => row - 1).filter((layer) => layer < 0 || layer % Math.ceil((last + 1) / 16) === 0);
  const [low, high] = [Math.log10(LOWEST_RATIO), Math.log10(top)];
  return {
    id: "ratio-plot", title: "Error by layer", height: 320, traces,
    caption: `Each point is a site's error as a multiple of what rounding explains. Up to ${rounding} is rounding, over ${bug} is not, and the grey band between is unclear. Equal bits lie on the bottom edge, and an infinite ratio on the top one. "other" is for sites in no layer.`,
    shapes: [{ type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, y0: rounding, y1: bug, fillcolor: colour("quiet"), opacity: 0.25, line: { width: 0 } }],
    x: { title: axisTitle("layer"), range: [-1.5, last + 0.5], tickvals: ticks, ticktext: ticks.map((layer) => layer < 0 ? "other" : String(layer)), showgrid: false },
    y: { title: axisTitle("error ÷ rounding"), type: "log", range: [low, high], dtick: Math.ceil((high - low) / 6), tickformat: "~g" },
  };
}
