// Shows a view: the one inside a report, or each one that a coordinator gives.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;
const STATES = {
  waiting: ["…", "Nothing compared yet"],
  running: ["▶", "No mismatch so far"],
  training: ["▶", "Training"],
  starting: ["…", "Nothing checked yet"],
  watching: ["▶", "Watching: no fault seen"],
  watched: ["■", "No fault seen in the samples"],
  guarding: ["▶", "Guarding: no fault seen"],
  guarded: ["■", "No fault seen by the guards"],
  suspicious: ["!", "A check failed"],
  unwatched: ["?", "Not watched"],
  stalled: ["‖", "Stalled"],
  restarting: ["‖", "Restarting"],
  investigating: ["≠", "Mismatch: finding out which node"],
  diagnosing: ["≠", "Mismatch: finding out why"],
  alarm: ["!", "Corruption caught"],
  lost: ["?", "Coordinator lost"],
  killed: ["?", "Killed"],
  match: ["✓", "No fault seen"],
  "within-rounding": ["≈", "Within rounding"],
  finished: ["■", "Finished"],
  faulty: ["✕", "Faulty"],
  diverged: ["≠", "Diverged"],
  inconclusive: ["?", "Inconclusive"],
  "not-comparable": ["∅", "Not comparable"],
  "workload-failed": ["!", "Workload failed"],
  campaign: ["■", "Best detector:"],
};
const SILENT = ["waiting", "starting", "unwatched", "stalled", "restarting", "lost", "killed", "inconclusive"];
const FINDINGS = ["faulty", "diverged", "alarm", "suspicious"];

const report = byId("report") && JSON.parse(byId("report").textContent);
let latest = null;
let drawn = "";
let isAwaitingTheEnd = false;

function showBanner({ status, host, action, reason }) {
  const [sign, words] = STATES[status];
  document.body.dataset.status = status;
  document.body.classList.toggle("silent", SILENT.includes(status));
  document.title = `${words} ${host} · Pairing`;
  write({ sign, status: words, host, action, reason });
}

function showText(view) {
  // Where there is an answer, it comes before the longer account of how it was reached.
  const hasAnswer = view.answer.length > 0 && ["faulty", "diverged"].includes(view.status);
  showBanner({ ...view, reason: hasAnswer ? "" : view.reason });
  document.body.classList.remove("stale");
  write({
    "run-name": view.run.name,
    "run-started": `started ${clock(view.run.started)}`,
    "run-folder": view.run.folder,
    freshness: `${report ? "report made" : view.is_over ? "ended; as of" : "live,"} ${clock(view.time)}`,
    warning: view.warning,
    warnings: view.warnings.join("\n"),
  });
  byId("injected").hidden = !view.injected;
  const observed = hasAnswer && panel("What was observed", element("p", { id: "observed" }, view.reason));
  update(byId("answer"), view.answer.map(table), observed, output(view.output));
  update(byId("tiles"), view.tiles.map(tile));
  update(byId("rounds"), view.rounds && nodesByRounds(view.rounds));
  update(byId("tables"), view.tables.map(table));
}

async function draw() {
  const { plots, bars, ratios } = latest;
  for (const [id, choices] of plots ? [["rank", range(plots.ranks).map(String)], ["phase", plots.phases]] : []) {
    update(byId(id), element("option", { value: "" }, "all"), choices.map((choice) => element("option", {}, choice)));
  }
  const wanted = JSON.stringify([plots, ratios, byId("rank").value, byId("phase").value, colour("card")]);
  if (wanted === drawn) return;
  drawn = wanted;
  const made = plots ? await plotsOfRun(plots) : (bars ?? []).map(stackedBars);
  if (wanted === drawn) showPlots(ratios ? [ratiosByLayer(ratios), ...made] : made);
}

function show(view) {
  if (view.time < latest?.time) return; // A slow answer was overtaken.
  latest = view;
  showText(view);
  draw();
}

// A finding stands when the coordinator goes. A clean run so far does not.
function showLost() {
  const reason = `No answer from the coordinator${latest ? ` since ${clock(latest.time)}` : ""}. What is below is old, and clears nothing. ${latest?.if_lost ?? ""}`.trim();
  const action = `Read the result with: pairing status ${latest?.run.folder ?? "RUN_DIR"}`;
  if (FINDINGS.includes(latest?.status)) write({ warning: `${reason} ${action}` });
  else showBanner({ status: "lost", host: latest?.host ?? "", action, reason });
  write({ freshness: "not live" });
  document.body.classList.add("stale");
}

// Against the origin, since an address may hold a password.
async function ask(route, options) {
  return (await fetch(new URL(route, location.origin + location.pathname), options)).json();
}

// A browser slows the timers of a tab in the background, but not the answer to a request that is open.
function awaitTheEnd() {
  if (isAwaitingTheEnd) return;
  isAwaitingTheEnd = true;
  ask("last-view").then(show, () => {}).finally(() => { isAwaitingTheEnd = false; });
}

async function poll() {
  const view = await ask("view", { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  if (view) show(view);
  if (view && !latest.is_over) awaitTheEnd();
  if (!view && !latest?.is_over) showLost();
  // A run that came to no verdict may be resumed at the same address.
  if (!latest?.is_over || SILENT.includes(latest.status)) setTimeout(poll, POLL_MS);
}

for (const id of ["rank", "phase"]) byId(id).addEventListener("change", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => latest && draw());
if (report) show(report);
else poll();
