// Run view: one run's summary statistics, breakdowns and paginated rows.

const MAX_CATEGORIES = 24;

function renderRunSummary(run) {
  const renderStat = (name, value, ...notes) =>
    h("div", h("dt", name), h("dd", h("strong", value), notes));
  const renderDetail = (text) => text && h("span.muted", text);
  const [failed, interval] = [countFailedRows(run), formatInterval(run)];
  const progress = { "--fraction": run.done / (run.rows || 1), "aria-valuenow": run.done };
  const bar = {
    role: "progressbar",
    "aria-label": "Rows done",
    "aria-valuemax": run.rows,
    ...progress,
  };
  const about = compact([run.model, run.solver, formatRunDateAndTag(run)]).join(" · ");
  const subtitle = h("p.muted", { title: run.folder }, about);
  return [
    renderHeading([run.benchmark, renderStateBadge(run)], subtitle),
    run.stopped && h("p.warnings", `The run stopped early: ${run.stopped}`),
    run.state === "stopped" &&
      h("p.muted", "To resume it, repeat its command with ", h("code", `--run-dir ${run.run}`)),
    run.error && h("p.warnings", `This run has no result: ${run.error}`),
    h(
      "dl.stats",
      renderStat(
        toSentenceCase(run.metric ?? "score"),
        formatScore(run),
        renderDetail(run.interval ? `95% interval ${interval}` : interval),
        renderDetail(run.repeats.length && `by repeat: ${run.repeats.map((s) => s?.toFixed(1) ?? "–").join(", ")}`),
        renderDetail(run.published !== null && `published: ${run.published}`),
      ),
      renderStat(
        "Rows",
        formatNumber(run.done),
        renderDetail(run.repeat_count > 1 && `${pluralize(run.rows / run.repeat_count, "row")} × ${run.repeat_count} repeats`),
        run.done < run.rows && [
          renderDetail(`of ${formatNumber(run.rows)}`),
          h("div.progress", bar),
        ],
      ),
      renderStat("Failed", formatNumber(failed)),
      renderStat(
        "Tokens per row",
        formatTokensPerRow(run),
        renderDetail(`${formatNumber(run.tokens)} in total`),
      ),
      renderStat("Time per row", formatTimePerRow(run)),
      run.cost !== null && renderStat("Cost", formatCost(run)),
    ),
  ];
}

/**
 * Renders the sidebar: scores by category, tool calls and warnings. `label` is the active category
 * filter, and `applyFilter(changes)` updates the filter.
 */
function renderRunBreakdown(
  { breakdowns, by_basis: byBasis, failures, degradations, unjudged, tools },
  label,
  applyFilter,
) {
  const renderCategory = (column, [value, { rows, score }]) => {
    const filterValue = `${column}=${value}`;
    const click = () => applyFilter({ label: filterValue === label ? "" : filterValue });
    return h(
      "button.category",
      {
        type: "button",
        click,
        "aria-pressed": filterValue === label,
        "--fraction": (score ?? 0) / 100,
      },
      h("span", h("bdi", value), " ", h("span.muted", formatNumber(rows))),
      h("strong", score?.toFixed(1) ?? "–"),
      h("span.progress", { "aria-hidden": "true" }),
    );
  };
  const warnings = [...Object.entries(failures), ...Object.entries(degradations)];
  if (unjudged) warnings.push(["not_judged", unjudged]);
  const renderCount = (name, text) => h("p.count-row", h("span", name), h("span.muted", text));
  const renderWarning = ([kind, { rows, example }]) => {
    return h(
      "div",
      renderCount(toSentenceCase(kind), pluralize(rows, "row")),
      h("p.muted", truncate(example, 200)),
    );
  };
  const calls = Object.entries(tools).map(([tool, count]) =>
    renderCount(formatToolName(tool), formatNumber(count)),
  );
  const bases = Object.entries(byBasis).map(([basis, { rows, score }]) =>
    renderCount(BASES[basis].name, `${score.toFixed(1)} on ${pluralize(rows, "row")}`),
  );
  return [
    Object.entries(breakdowns).map(([column, parts]) => {
      const visible = Object.entries(parts).slice(0, MAX_CATEGORIES);
      const more = Object.keys(parts).length - visible.length;
      return h(
        "section",
        h("h2", `Score by ${column}`),
        visible.map((part) => renderCategory(column, part)),
        more > 0 && h("p.muted", `and ${formatNumber(more)} more`),
      );
    }),
    bases.length && h("section", h("h2", "Score by basis"), bases),
    calls.length && h("section", h("h2", "Tool calls"), calls),
    warnings.length && h("section", h("h2", "Warnings"), warnings.map(renderWarning)),
  ];
}

async function loadRunView(query, signal) {
  const [at, filter] = [query.get("at") ?? "", parseFilter(query)];
  const [cache, filters] = [new RenderCache(), new RowFilters(filter, () => goToPage(1))];
  const [head, list, sidebar] = [h("div"), h("ul.list"), h("aside", { "aria-label": "Breakdown" })];
  const pagination = new Pagination((to) => goToPage(to).then(() => filters.node.scrollIntoView()));
  const rows = h("section.rows", { "aria-label": "Rows" });
  let [page, latestRequest, run] = [Number(query.get("page")) || 1, 0, null];

  async function load(fields) {
    const request = ++latestRequest;
    const reply = await apiGet("run", { at, ...filter, page, ...fields }, signal);
    if (request === latestRequest) render((run = reply));
  }

  async function goToPage(number) {
    page = number;
    replaceRoute("run", { at, ...filter, page: page > 1 && page });
    await load().catch(createErrorHandler(signal));
  }

  function applyFilter(changes) {
    Object.assign(filter, changes);
    goToPage(1).then(() => filters.node.scrollIntoView({ block: "nearest" }));
  }

  function render({ about, whole: isComplete }) {
    const summary = JSON.stringify(about);
    setChildren(
      head,
      cache.get("head", summary, () => renderRunSummary(about)),
    );
    const breakdown = () => renderRunBreakdown(about, filter.label, applyFilter);
    const focused = [...sidebar.querySelectorAll("button")].indexOf(document.activeElement);
    setChildren(sidebar, cache.get("side", summary + filter.label, breakdown));
    sidebar.querySelectorAll("button")[focused]?.focus({ preventScroll: true });
    filters.update(run);
    const items = run.rows.map((row) => {
      const href = routeUrl("row", { at, id: row.id, repeat: row.repeat, ...filter });
      const answers = [
        row.prediction ? ["Answer", row.prediction] : ["Error", row.error],
        ["Gold", row.gold],
      ];
      const build = () => renderRowItem(row, at, href, answers, renderOutcomeBadge(row));
      return cache.get(`row ${row.id} ${row.repeat}`, JSON.stringify([row, href]), build);
    });
    setChildren(list, items);
    const clear = () => applyFilter(parseFilter(new URLSearchParams()));
    const renderEmpty = () => renderNoRows(Object.values(filter).some(Boolean) && clear);
    rows.ariaBusy = !isComplete;
    setChildren(
      rows,
      filters.node,
      items.length ? [list, pagination.update(run)] : isComplete && renderEmpty(),
    );
  }

  // With `glance`, the server reads only the start of the run. That is enough only for the first
  // unfiltered page.
  await load({ glance: page === 1 && !Object.values(filter).some(Boolean) });
  if (!run.whole) load().catch(createErrorHandler(signal));
  poll(signal, REFRESH_SECONDS, load);

  const node = h(
    "div.page",
    renderToolbar([["Runs", routeUrl("runs")], [run.about.benchmark]]),
    head,
    h("div.with-aside", rows, sidebar),
    renderKeyHints(["j k", "next and previous row"], ["Enter", "open"], ["/", "search"]),
  );
  const title = `${run.about.benchmark}, ${formatRunName(run.about)}`;
  const keys = { ...listShortcuts(list), "/": () => filters.search.focus() };
  return { title, node, keys, onMount: () => restoreRowFocus(list) };
}

function renderNoRows(clearFilter) {
  if (!clearFilter) return renderEmptyState(h("h2", "No row has finished yet"));
  return renderEmptyState(
    h("h2", "No row matches"),
    renderButton("", null, "Show all rows", { click: clearFilter }),
  );
}

class Pagination {
  #range = h("span.muted");
  #page = 1;
  #buttons;
  #node;

  constructor(goToPage) {
    this.#buttons = [
      renderIconButton("left", "Previous page", { click: () => goToPage(this.#page - 1) }),
      renderIconButton("right", "Next page", { click: () => goToPage(this.#page + 1) }),
    ];
    this.#node = h("nav.pagination", { "aria-label": "Pages" }, this.#range, this.#buttons);
  }

  update({ first, rows, matching, per_page: perPage }) {
    const [previous, next] = this.#buttons;
    this.#page = first / perPage + 1;
    const [from, to, all] = [first + 1, first + rows.length, matching].map(formatNumber);
    this.#range.textContent = `${from} to ${to} of ${all}`;
    [previous.disabled, next.disabled] = [first === 0, first + rows.length >= matching];
    return matching > perPage && this.#node;
  }
}
