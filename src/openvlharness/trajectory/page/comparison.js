// Runs side by side: their scores and differences, what they cost, and the rows that moved.

const SIGNIFICANT = 0.05;
const LISTED_ROWS = 200;

/** `comparison` is one of `ovl compare --json`. `rowList(ids, side)` may draw its moved rows. */
function comparisonView(comparison, { rowList = idList } = {}) {
  const { benchmark, rows, left_out: leftOut, sides, warning } = comparison;
  const [first, ...others] = sides;
  const shared = `${counted(rows, "row")} that every run has scored`;
  return h(
    "section.comparison",
    h("h1", benchmark),
    warning && h("p.caveats", { role: "alert" }, warning),
    h("p.quiet", shared, leftOut ? `; ${leftOut.toLocaleString()} more are left out` : "", "."),
    others.map((side) => verdictCard(side, first)),
    h("h2", "Score, with its 95% interval"),
    intervalPlot(
      sides.map((side) => ({ name: side.name, value: side.score, interval: side.interval })),
      { from: 0, to: 100 },
    ),
    h("h2", `Difference from ${first.name} on the same rows, in points`),
    differencePlot(others),
    h("h2", "What a row takes"),
    costTable(comparison),
    others.map((side) => [
      movedRows(`Won by ${side.name}`, side.difference.won, side, rowList),
      movedRows(`Lost by ${side.name}`, side.difference.lost, side, rowList),
    ]),
  );
}

function signed(value) {
  return `${value > 0 ? "+" : value < 0 ? "−" : ""}${Math.abs(value).toFixed(1)}`;
}

function toneOf({ p, won, lost }) {
  return p >= SIGNIFICANT ? "idle" : won.length > lost.length ? "good" : "bad";
}

function verdictCard(side, first) {
  const { points, interval, p, won, lost } = side.difference;
  const tone = toneOf(side.difference);
  const reading = { idle: "Chance could explain the difference", good: "Better", bad: "Worse" };
  const chance = p < 0.001 ? "p\u00a0<\u00a00.001" : `p\u00a0=\u00a0${p.toPrecision(2)}`;
  return h(
    "div.answer",
    { "data-tone": tone },
    h("p.status.label", reading[tone]),
    h("p.headline", `${signed(points)} points`),
    h(
      "p",
      `${side.name} against ${first.name}: 95% interval ${interval.map(signed).join(" to ")}. `,
      `It won ${counted(won.length, "row")} and lost ${lost.length.toLocaleString()} `,
      `(exact sign test, ${chance}).`,
    ),
  );
}

function differencePlot(sides) {
  const furthest = Math.max(...sides.flatMap((side) => side.difference.interval.map(Math.abs)));
  const reach = [2, 4, 10, 20, 40, 60, 100].find((limit) => limit >= furthest);
  const marks = sides.map(({ name, difference }) => {
    const { points, interval } = difference;
    return { name, value: points, interval, tone: toneOf(difference) };
  });
  return intervalPlot(marks, { from: -reach, to: reach, label: signed });
}

/** A line for each `{ name, value, interval, tone }`. It is HTML, so its text never shrinks. */
function intervalPlot(marks, { from, to, label = (value) => value.toFixed(1) }) {
  const at = (value) => `${(100 * (value - from)) / (to - from)}%`;
  const ticks = [0, 1, 2, 3, 4].map((step) => from + ((to - from) * step) / 4);
  const line = ({ name, value, interval, tone }) => {
    const [low, high] = interval ?? [value, value];
    const said = `${label(low)} to ${label(high)}`;
    return [
      h("span.name", name),
      h(
        "div.track",
        { role: "img", "aria-label": said, title: said, "data-tone": tone },
        ticks.map((tick) => h(tick === 0 && from < 0 ? "i.zero" : "i", { "--at": at(tick) })),
        h("span.span", { "--at": at(low), "--to": at(high) }),
        h("span.dot", { "--at": at(value) }),
      ),
      h("span.figure", label(value)),
    ];
  };
  const axis = ticks.map((tick) => h("span", { "--at": at(tick) }, `${tick}`.replace("-", "−")));
  return h("div.intervals", marks.map(line), h("div.axis", { "aria-hidden": "true" }, axis));
}

function costTable({ sides, metric }) {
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
  const row = (side) =>
    h(
      "tr",
      h("th", { scope: "row" }, side.name, side.name !== side.model && h("small", breakable(side.model))),
      columns.map(([, cell]) => h("td", cell(side))),
    );
  const head = ["Run", ...columns.map(([name]) => name)];
  return h(
    "div.usage.scrolls",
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
      h("tbody", sides.map(row)),
    ),
  );
}

function movedRows(title, ids, side, rowList) {
  const more = ids.length - LISTED_ROWS;
  return (
    ids.length && [
      h("h2", `${title}: ${counted(ids.length, "row")}`),
      rowList(ids.slice(0, LISTED_ROWS), side),
      more > 0 && h("p.quiet", `and ${figures(more)} more`),
    ]
  );
}

function idList(ids) {
  return h(
    "ul.ids",
    ids.map((id) => h("li", id)),
  );
}
