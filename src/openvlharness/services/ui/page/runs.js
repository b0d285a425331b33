// Runs view: the runs in the work directory grouped by dataset, and the optimizer jobs.

const OUTCOMES = new Map([
  ["right", { name: "Right", tone: "good", icon: "check" }],
  ["partial", { name: "Partly right", tone: "warn", icon: "half" }],
  ["wrong", { name: "Wrong", tone: "bad", icon: "cross" }],
  ["failed", { name: "Failed", tone: "warn", icon: "alert" }],
  ["unscored", { name: "Not scored", tone: "idle", icon: "dash" }],
]);

function renderBadge(tone, content, title) {
  return h("span.badge", { "data-tone": tone, title }, content);
}

function renderOutcomeBadge({ outcome, merit: score }) {
  const { name, tone, icon: iconName } = OUTCOMES.get(outcome);
  const text = outcome === "partial" ? `${Math.round(100 * score)}%` : name;
  return renderBadge(tone, [renderIcon(iconName), text], name);
}

function renderStateBadge({ state, stopped, error }) {
  if (state === "finished") return error && renderBadge("bad", "No answers", error);
  if (state === "waiting") return renderBadge("idle", "Waiting");
  if (state === "running") return renderBadge("busy", "Running");
  return renderBadge("warn", "Stopped", stopped);
}

/** Returns a run's score. A run in progress has only the mean of its rows so far. */
function getScore({ score, row_mean: mean }) {
  return score ?? mean;
}

function formatScore(run) {
  return getScore(run)?.toFixed(1) ?? "–";
}

function formatInterval({ interval, state }) {
  if (interval) return interval.map((end) => end.toFixed(1)).join(" to ");
  return state === "running" ? "so far" : "";
}

/** Renders the score and its confidence interval on a scale from 0 to 100. */
function renderScoreBar(run) {
  const [score, toPercent] = [getScore(run), (value) => `${Math.max(0, Math.min(100, value))}%`];
  const [low, high] = run.interval ?? [score, score];
  return h(
    "span.score-line",
    { "aria-hidden": "true" },
    score !== null && [
      h("i", { "--left": toPercent(low), "--right": toPercent(high) }),
      h("b", { "--left": toPercent(score) }),
    ],
  );
}

function countFailedRows({ failures }) {
  return Object.values(failures).reduce((sum, { rows }) => sum + rows, 0);
}

function formatTokensPerRow({ tokens, done }) {
  return done ? formatNumber(Math.round(tokens / done)) : "–";
}

function formatTimePerRow({ seconds, done }) {
  return done ? formatDuration(seconds / done) : "–";
}

/** Formats a run's cost without a symbol: the currency is that of the configured prices. */
function formatCost({ cost }) {
  return cost === null ? "–" : cost.toFixed(cost < 1 ? 3 : 2);
}

function formatRunName({ model, solver, differs }) {
  return compact([shortenModelName(model), solver, differs]).join(" · ") || "Predictions";
}

function formatRunDateAndTag({ created, tag }) {
  const format = { dateStyle: "medium", timeStyle: "short" };
  const when = created && new Date(created).toLocaleString(undefined, format);
  return compact([when, tag !== "default" && tag]).join(" · ");
}

const REFRESH_SECONDS = 2;

/** The ticked runs and the scroll position, for coming back to the list. */
const runListState = { selected: new Set(), scroll: 0 };

async function loadRunsView(_, signal) {
  const [cache, selected] = [new RenderCache(), runListState.selected];
  const groups = h("div.groups");
  const compare = renderButton(".primary", null, "Compare", { click: () => openComparison() });
  const [hint, selectionCount] = [h("p.muted", "Tick two runs to compare them."), h("span")];
  const selectionBar = h("div.selection-bar", selectionCount, compare);
  const fetchListing = async () => {
    const replies = await Promise.all(["runs", "jobs"].map((list) => apiGet(list, {}, signal)));
    const { folder, runs, jobs } = Object.assign(...replies);
    const isWhole = ({ damage }) => !damage;
    const damaged = [...runs, ...jobs].filter((each) => !isWhole(each));
    return { folder, runs: runs.filter(isWhole), jobs: jobs.filter(isWhole), damaged };
  };
  let listing = await fetchListing();

  /**
   * Opens the comparison. Its baseline is a `direct` run if one is selected, or else the oldest.
   */
  function openComparison() {
    const runs = listing.runs.filter((run) => selected.has(run.at)).reverse();
    runs.sort((a, b) => (b.solver === "direct") - (a.solver === "direct"));
    location.hash = routeUrl("compare", { at: runs.map((run) => run.at) });
  }

  function setSelected(at, isSelected) {
    if (isSelected) selected.add(at);
    else selected.delete(at);
    render();
  }

  function render() {
    for (const at of selected) if (!listing.runs.some((run) => run.at === at)) selected.delete(at);
    const names = new Map(listing.runs.map((run) => [run.source, run.benchmark]));
    const hasCost = listing.runs.some((run) => run.cost !== null);
    const tables = [...names].map(([source, name]) => {
      const isShared = [...names.values()].filter((other) => other === name).length > 1;
      const { node, body } = cache.get(`table ${source}`, `${hasCost} ${isShared}`, () =>
        renderRunTable(isShared ? source : name, hasCost),
      );
      const rows = listing.runs
        .filter((run) => run.source === source)
        .map((run) => {
          const row = cache.get(`row ${run.at}`, true, () => new RunTableRow(run, setSelected));
          return row.update(run, hasCost);
        });
      setChildren(body, rows);
      return node;
    });
    const { jobs, damaged } = listing;
    if (jobs.length)
      tables.push(cache.get("jobs", JSON.stringify(jobs), () => renderJobList(jobs)));
    if (damaged.length)
      tables.push(cache.get("damaged", JSON.stringify(damaged), () => renderDamagedList(damaged)));
    setChildren(groups, tables.length ? tables : cache.get("none", true, renderNoRuns));
    compare.disabled = selected.size < 2;
    [hint.hidden, selectionBar.hidden] = [listing.runs.length < 2, !selected.size];
    selectionCount.textContent = selected.size < 2 ? "Tick one more" : `${selected.size} runs`;
  }

  render();
  poll(signal, REFRESH_SECONDS, async () => {
    listing = await fetchListing();
    render();
  });
  const folder = h("p.muted", "In ", h("code", renderBreakable(listing.folder)));
  const node = h("div.page", renderHeading("Runs", folder, hint), groups, selectionBar);
  lastRowOpened = null; // another run may have a row with the same id
  const onMount = () => {
    scrollTo(0, runListState.scroll);
    addEventListener("scroll", () => (runListState.scroll = scrollY), { signal });
  };
  return { title: "Runs", node, keys: listShortcuts(groups), onMount };
}

function renderDamagedList(items) {
  const renderItem = ({ at, damage }) =>
    h(
      "li.item",
      h("div.item-text", h("p.item-title", renderBreakable(at)), h("p.muted", damage)),
      renderBadge("bad", "Damaged"),
    );
  return h(
    "section",
    h("h2", "Damaged"),
    h("ul.list.damaged", items.map(renderItem)),
    h("p.muted", "Restore the file from a copy, or run the evaluation or the job again."),
  );
}

function renderNoRuns() {
  return renderEmptyState(
    h("h2", "No runs here yet"),
    h(
      "p",
      "Measure whether tools help your model on your own questions. The run shows here as it goes.",
    ),
    renderTextBlock("ovl eval --data questions.jsonl --baseline"),
    h("p.muted", "For runs in another folder, start ovl ui with ", h("code", "--work-dir"), "."),
  );
}

/** The numeric columns of runs, as `[name, priority, format]`. Narrow pages hide some. */
function getNumericColumns(hasCost) {
  const formatDone = ({ done, rows }) =>
    formatNumber(done) + (done < rows ? ` of ${formatNumber(rows)}` : "");
  const formatFailed = (run) => {
    const failed = countFailedRows(run);
    return h(failed ? "span.has-failures" : "span", formatNumber(failed));
  };
  return [
    ["Rows", "medium", formatDone],
    ["Failed", "medium", formatFailed],
    ["Tokens per row", "low", formatTokensPerRow],
    ["Time per row", "low", formatTimePerRow],
    ...(hasCost ? [["Cost", "medium", formatCost]] : []),
  ];
}

function renderRunTable(name, hasCost) {
  const renderHeader = (selector, ...text) => h(`th${selector}`, { scope: "col" }, text);
  const head = h(
    "tr",
    renderHeader(".checkbox-cell", h("span.visually-hidden", "Compare")),
    renderHeader(".run-name", "Run"),
    renderHeader(".score", "Score", h("span.medium-priority", ", with its 95% interval")),
    getNumericColumns(hasCost).map(([text, priority]) =>
      renderHeader(`.numeric.${priority}-priority`, text),
    ),
  );
  const body = h("tbody");
  return { node: h("section", h("h2", name), h("table.runs", h("thead", head), body)), body };
}

/** Table row of one run. Its checkbox and link are reused across updates, so they keep focus. */
class RunTableRow {
  #node = h("tr");
  #state = h("span");
  #link;
  #staticCells;
  #cache = new RenderCache();

  constructor(run, setSelected) {
    const change = ({ target }) => setSelected(run.at, target.checked);
    const label = `Compare ${formatRunName(run)}, ${formatRunDateAndTag(run)}`;
    const checked = runListState.selected.has(run.at) ? "" : null;
    this.#link = h("a", { href: routeUrl("run", { at: run.at }), title: run.model });
    this.#staticCells = [
      h(
        "td.checkbox-cell",
        h("label", h("input", { type: "checkbox", "aria-label": label, checked, change })),
      ),
      h(
        "th.run-name",
        { scope: "row" },
        h("p", this.#link, this.#state),
        h("p.muted", formatRunDateAndTag(run)),
      ),
    ];
  }

  update(run, hasCost) {
    const cells = this.#cache.get("cells", JSON.stringify([run, hasCost]), () => {
      this.#link.textContent = formatRunName(run);
      setChildren(this.#state, renderStateBadge(run));
      const interval = h("span.muted", formatInterval(run));
      const score = h("div", h("strong", formatScore(run)), renderScoreBar(run), interval);
      const numbers = getNumericColumns(hasCost).map(([, priority, format]) =>
        h(`td.numeric.${priority}-priority`, format(run)),
      );
      return [h("td.score", score), numbers];
    });
    setChildren(this.#node, this.#staticCells, cells);
    return this.#node;
  }
}

function renderJobList(jobs) {
  const renderItem = ({ at, method, cell, optimizer_seed: seed, verdict }) => {
    const details = `${formatJobSolver(cell)} · seed ${seed} · ${at}`;
    const content = {
      title: `${method} on ${cell.task}`,
      lines: [h("p.answers", verdict.headline), h("p.muted.item-meta", details)],
      badge: renderBadge(verdict.tone, verdict.label),
    };
    return h("li", renderItemLink({ href: routeUrl("job", { at }) }, content));
  };
  return h("section", h("h2", "Prompt optimization"), h("ul.list.jobs", jobs.map(renderItem)));
}

/** View of one optimizer job, rendered as in its saved report and refreshed while it runs. */
async function loadJobView(query, signal) {
  const [at, openKeys, cache] = [query.get("at") ?? "", new Set(), new RenderCache()];
  const href = serverUrl("api/job/prompts", { at });
  const save = renderButton(".ghost", "save", "Save prompts", { href, download: "" });
  const body = h("div");
  let job;

  async function load() {
    const reply = await apiGet("job", { at }, signal);
    job = reply.job;
    save.hidden = !reply.has_prompts;
    setChildren(
      body,
      cache.get("job", JSON.stringify(job), () => renderJob(job, { openKeys, renderCommand })),
    );
  }

  await load();
  poll(signal, REFRESH_SECONDS, () => job.state !== "finished" && load());
  const node = h(
    "div.page.comparison-page",
    renderToolbar([["Runs", routeUrl("runs")], [at]], save),
    body,
  );
  return { title: `${job.method} on ${job.cell.task}`, node };
}
