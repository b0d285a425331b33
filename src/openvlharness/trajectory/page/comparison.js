// Comparison of runs: scores, paired differences, cost, and the rows won and lost.

const SIGNIFICANCE_LEVEL = 0.05;
const MAX_UNFOLDED_ROWS = 50;

/**
 * Renders one comparison of `ovl compare --json`. `renderRows(ids, side, outcome)` overrides how the rows
 * won and lost are listed.
 */
function renderComparison(comparison, { renderRows = renderIdList } = {}) {
  const { benchmark, rows, left_out: excluded, sides, warning } = comparison;
  const [first, ...others] = sides;
  const shared = `${pluralize(rows, "row")} that every run has scored`;
  return h(
    "section.comparison",
    h("h1", benchmark),
    warning && h("p.warnings", { role: "alert" }, warning),
    h("p.muted", shared, excluded ? `; ${excluded.toLocaleString()} more are left out` : "", "."),
    others.map((side) => renderVerdictCard(side, first)),
    h("h2", "Score, with its 95% interval"),
    renderIntervalPlot(
      sides.map((side) => ({ name: side.name, value: side.score, interval: side.interval })),
      { from: 0, to: 100 },
    ),
    h("h2", `Difference from ${first.name} on the same rows, in points`),
    renderDifferencePlot(others),
    h("h2", "Cost per row"),
    renderCostTable(comparison),
    others.map((side) => [
      renderChangedRows("won", side, renderRows),
      renderChangedRows("lost", side, renderRows),
    ]),
  );
}

function formatSigned(value) {
  return `${value > 0 ? "+" : value < 0 ? "−" : ""}${Math.abs(value).toFixed(1)}`;
}

function getDifferenceTone({ p, won, lost }) {
  return p >= SIGNIFICANCE_LEVEL ? "idle" : won.length > lost.length ? "good" : "bad";
}

function renderVerdictCard(side, first) {
  const { points, interval, p, won, lost } = side.difference;
  const tone = getDifferenceTone(side.difference);
  const labels = { idle: "Chance could explain the difference", good: "Better", bad: "Worse" };
  const pValue = p < 0.001 ? "p\u00a0<\u00a00.001" : `p\u00a0=\u00a0${p.toPrecision(2)}`;
  return h(
    "div.answer",
    { "data-tone": tone },
    h("p.status.label", labels[tone]),
    h("p.headline", `${formatSigned(points)} points`),
    h(
      "p",
      `${side.name} against ${first.name}: 95% interval ${interval.map(formatSigned).join(" to ")}. `,
      `It won ${pluralize(won.length, "row")} and lost ${lost.length.toLocaleString()} `,
      `(exact sign test, ${pValue}).`,
    ),
  );
}

function renderDifferencePlot(sides) {
  const maxMagnitude = Math.max(...sides.flatMap((side) => side.difference.interval.map(Math.abs)));
  const axisLimit = [2, 4, 10, 20, 40, 60, 100].find((limit) => limit >= maxMagnitude);
  const marks = sides.map(({ name, difference }) => {
    const { points, interval } = difference;
    return { name, value: points, interval, tone: getDifferenceTone(difference) };
  });
  return renderIntervalPlot(marks, { from: -axisLimit, to: axisLimit, label: formatSigned });
}

/**
 * Plots a confidence interval for each `{ name, value, interval, tone }`. It is HTML instead of
 * SVG, so its text does not scale down.
 */
function renderIntervalPlot(marks, { from, to, label = (value) => value.toFixed(1) }) {
  const toPercent = (value) => `${(100 * (value - from)) / (to - from)}%`;
  const ticks = [0, 1, 2, 3, 4].map((step) => from + ((to - from) * step) / 4);
  const renderInterval = ({ name, value, interval, tone }) => {
    const [low, high] = interval ?? [value, value];
    const description = `${label(low)} to ${label(high)}`;
    return [
      h("span.name", name),
      h(
        "div.track",
        { role: "img", "aria-label": description, title: description, "data-tone": tone },
        ticks.map((tick) =>
          h(tick === 0 && from < 0 ? "i.zero" : "i", { "--left": toPercent(tick) }),
        ),
        h("span.interval-bar", { "--left": toPercent(low), "--right": toPercent(high) }),
        h("span.dot", { "--left": toPercent(value) }),
      ),
      h("span.numeric", label(value)),
    ];
  };
  const axis = ticks.map((tick) =>
    h("span", { "--left": toPercent(tick) }, `${tick}`.replace("-", "−")),
  );
  return h(
    "div.interval-plot",
    marks.map(renderInterval),
    h("div.axis", { "aria-hidden": "true" }, axis),
  );
}

function renderCostTable({ sides, metric }) {
  const columns = [
    ["Tokens", (side) => Math.round(side.tokens).toLocaleString()],
    ["Seconds", (side) => side.seconds.toFixed(1)],
    ["Tool calls", (side) => side.tool_calls.toFixed(1)],
    ["Failed", (side) => side.failed.toLocaleString()],
    sides.some((side) => side.cost !== null) && [
      "Cost of the run",
      (side) => side.cost?.toPrecision(3) ?? "–",
    ],
    sides.some((side) => Math.abs((side.headline ?? side.score) - side.score) > 1e-6) && [
      `Own ${metric}`,
      (side) => side.headline?.toFixed(1) ?? "–",
    ],
  ].filter(Boolean);
  const renderRow = (side) =>
    h(
      "tr",
      h(
        "th",
        { scope: "row" },
        side.name,
        side.name !== side.model && h("small", renderBreakable(side.model)),
      ),
      columns.map(([, cell]) => h("td", cell(side))),
    );
  const head = ["Run", ...columns.map(([name]) => name)];
  return h(
    "div.usage.scroll-x",
    { tabindex: 0 },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          head.map((name) => h("th", { scope: "col" }, name)),
        ),
      ),
      h("tbody", sides.map(renderRow)),
    ),
  );
}

function renderChangedRows(outcome, side, renderRows) {
  const ids = side.difference[outcome];
  const title = `${toSentenceCase(outcome)} by ${side.name}: ${pluralize(ids.length, "row")}`;
  const isShort = ids.length <= MAX_UNFOLDED_ROWS;
  const summary = h("summary", h("h2", title));
  return (
    ids.length &&
    h("details.changed-rows", { open: isShort ? "" : null }, summary, renderRows(ids, side, outcome))
  );
}

function renderIdList(ids) {
  return h(
    "ul.ids",
    ids.map((id) => h("li", id)),
  );
}
