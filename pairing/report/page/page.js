// Shows a view: the one inside a report, or each one that a coordinator gives.
"use strict";

const POLL_MS = 1000;
const POLL_AFTER_THE_END_MS = 3000;
const PATIENCE_MS = 4000;
const STATES = {
  waiting: ["…", "Nothing compared yet"],
  joining: ["…", "Waiting for nodes to join"],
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
  campaign: ["■", "Best detector"],
};
const SILENT = ["waiting", "joining", "starting", "unwatched", "stalled", "restarting", "lost", "killed", "inconclusive"];
const FINDINGS = ["faulty", "diverged", "alarm", "suspicious"];

const report = byId("report") && JSON.parse(byId("report").textContent);
let latest = null;
let drawn = "";
let isAwaitingTheEnd = false;

// A sweep's pairings are views within its own. The address says which is open.
const opened = () => location.hash.slice(1);
const shown = () => (Object.hasOwn(latest.inner ?? {}, opened()) ? latest.inner[opened()] : latest);

function showBanner({ status, host, action, reason }) {
  const [sign, words] = STATES[status];
  document.body.dataset.status = status;
  document.body.classList.toggle("silent", SILENT.includes(status));
  document.title = [words, host, "Pairing"].filter(Boolean).join(" · ");
  write({ sign, status: words, host, action, reason });
}

function whereTheReportIs({ report: path, is_over: isOver, run }) {
  return path ? `its report ${isOver ? "is" : "will be"} in ${path}` : `for its report, run: pairing report ${run.folder}`;
}

function showText(view) {
  // Where there is an answer, it comes before the longer account of how it was reached.
  const hasAnswer = view.answer.length > 0 && ["faulty", "diverged"].includes(view.status);
  showBanner({ ...view, reason: hasAnswer ? "" : view.reason });
  document.body.classList.remove("stale");
  write({
    "run-name": view.run.name,
    "run-started": `started ${clock(view.run.started)}`,
    "run-folder": report ? view.run.folder : whereTheReportIs(view),
    freshness: `${report ? "report made" : view.is_over ? "ended; as of" : "live,"} ${clock(view.time)}`,
    warning: view.warning,
    warnings: view.warnings.join("\n"),
  });
  byId("back").hidden = view === latest;
  byId("injected").hidden = !view.injected;
  const observed = hasAnswer && panel("What was observed", element("p", { id: "observed" }, prose(view.reason)));
  update(byId("answer"), view.answer.map(table), observed, output(view.output));
  update(byId("tiles"), view.tiles.map(tile));
  update(byId("rounds"), view.rounds && nodesByRounds(view.rounds));
  update(byId("tables"), view.tables.map(table));
}

async function draw() {
  const { plots, bars, ratios } = shown();
  for (const [id, choices] of plots ? [["rank", range(plots.ranks).map(String)], ["phase", plots.phases]] : []) {
    update(byId(id), element("option", { value: "" }, "all"), choices.map((choice) => element("option", {}, choice)));
  }
  const wanted = JSON.stringify([plots, ratios, byId("rank").value, byId("phase").value, colour("card")]);
  if (wanted === drawn || document.querySelector(".plot:active")) return; // Drawing would end a drag.
  drawn = wanted;
  const made = plots ? await plotsOfRun(plots) : (bars ?? []).map(stackedBars);
  // A live page fetches Plotly with nothing yet to plot, since the coordinator may be gone when there is.
  if ((made.length || ratios || !report) && !await hasPlotly()) drawn = "";
  if (wanted === drawn) showPlots(ratios ? [ratiosByLayer(ratios), ...made] : made);
}

function show(view) {
  if (view.time < latest?.time) return; // A slow answer was overtaken.
  const before = latest && shown().run.started;
  latest = view;
  if (shown().run.started !== before) zooms.clear();
  showText(shown());
  draw();
}

// A finding stands when the coordinator goes. A clean run so far does not.
function showLost() {
  const view = latest && shown();
  const reason = `No answer from the coordinator${view ? ` since ${clock(latest.time)}` : ""}. What is below is old, and clears nothing. ${view?.if_lost ?? ""}`.trim();
  const action = `Read the result with: pairing status ${latest?.run.folder ?? "RUN_DIR"}`;
  const isFinding = Boolean(view?.if_killed) || FINDINGS.includes(view?.status);
  if (view?.if_killed) showBanner(view.if_killed);
  if (isFinding) write({ warning: `${reason} ${action}` });
  else showBanner({ status: "lost", host: view?.host ?? "", action, reason });
  write({ freshness: "not live", "run-folder": latest && whereTheReportIs({ ...latest, report: null }) });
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

async function refresh() {
  const view = await ask(`view?of=${encodeURIComponent(opened())}`, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  if (view) show(view);
  if (view && !latest.is_over) awaitTheEnd();
  if (!view && !latest?.is_over) showLost();
}

// It never stops, since this run may resume at the same address, or another may take it.
async function poll() {
  await refresh();
  setTimeout(poll, latest?.is_over ? POLL_AFTER_THE_END_MS : POLL_MS);
}

for (const id of ["rank", "phase"]) byId(id).addEventListener("change", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => latest && draw());
addEventListener("hashchange", () => {
  zooms.clear();
  scrollTo(0, 0);
  if (report || latest?.is_over) show(latest);
  else refresh();
});
if (report) show(report);
else poll();
