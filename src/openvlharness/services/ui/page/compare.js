// Comparison views: several runs compared, and one row of two runs side by side.

let lastComparison = null; // cached while the user steps through its rows

async function fetchComparison(runPaths, signal, { fresh = false } = {}) {
  const name = JSON.stringify(runPaths);
  if (fresh || lastComparison?.name !== name) {
    lastComparison = { name, ...(await apiGet("comparison", { at: runPaths }, signal)) };
  }
  return lastComparison;
}

async function loadCompareView(query, signal) {
  const runPaths = query.getAll("at");
  const { comparison } = await fetchComparison(runPaths, signal, { fresh: true });
  const lists = [];
  const renderRows = (ids, side, outcome) => {
    lists.push(new ChangedRowList(ids, comparison, side, outcome, runPaths, signal));
    return lists.at(-1).node;
  };
  const swapped = routeUrl("compare", { at: [...runPaths.slice(1), runPaths[0]] });
  const title = formatComparisonName(comparison);
  const node = h(
    "div.page.comparison-page",
    renderToolbar(
      [["Runs", routeUrl("runs")], [title]],
      renderButton(".ghost", "swap", "Swap", {
        href: swapped,
        title: "Use the next run as the baseline",
      }),
    ),
    renderComparison(comparison, { renderRows }),
  );
  await Promise.all(lists.map((list) => list.goToPage(1)));
  const onMount = () => restoreRowFocus(node);
  return { title, node, keys: listShortcuts(node, "a.item"), onMount };
}

const CHANGED_ROWS_PER_PAGE = 25;

/** The rows that one run won, or lost, against the first: a page at a time. */
class ChangedRowList {
  node = h("div");
  #pagination = new Pagination((page) => this.goToPage(page).catch(createErrorHandler(this.signal)));

  constructor(ids, { sides }, side, outcome, runPaths, signal) {
    Object.assign(this, { ids, sides, number: sides.indexOf(side), outcome, runPaths, signal });
  }

  async goToPage(page) {
    const first = (page - 1) * CHANGED_ROWS_PER_PAGE;
    const id = this.ids.slice(first, first + CHANGED_ROWS_PER_PAGE);
    const at = [this.runPaths[0], this.runPaths[this.number]];
    const { rows } = await apiGet("changed", { at, id, won: this.outcome === "won" }, this.signal);
    const position = { first, rows, matching: this.ids.length, per_page: CHANGED_ROWS_PER_PAGE };
    const items = rows.map((pair) => this.#renderItem(pair));
    setChildren(this.node, h("ul.list", items), this.#pagination.update(position));
  }

  #renderItem([before, after]) {
    if (!before || !after) return null;
    const format = ({ prediction, right, repeats }) =>
      (prediction || "no answer") + (repeats > 1 ? ` (right in ${right} of ${repeats})` : "");
    const answers = [
      [this.sides[0].name, format(before)],
      [this.sides[this.number].name, format(after)],
      ["Gold", after.gold],
    ];
    const repeats = before.repeats * after.repeats > 1 && `${before.repeat},${after.repeat}`;
    const href = routeUrl("pair", { at: this.runPaths, side: this.number, id: after.id, repeats });
    return renderRowItem(after, this.runPaths[this.number], href, answers, renderIcon("right"));
  }
}

function formatComparisonName({ sides: [first, ...others] }) {
  return `${others.map((side) => side.name).join(", ")} against ${first.name}`;
}

/** View of one row in two runs: the first, and the one at index `side`. */
async function loadPairView(query, signal) {
  const [runPaths, id, side] = [
    query.getAll("at"),
    query.get("id"),
    Number(query.get("side")) || 1,
  ];
  const repeats = query.get("repeats")?.split(",") ?? [];
  const [{ comparison }, ...rows] = await Promise.all([
    fetchComparison(runPaths, signal),
    ...[runPaths[0], runPaths[side]].map((at, column) =>
      apiGet("row", { at, id, repeat: repeats[column] }, signal),
    ),
  ]);
  lastRowOpened = `${id} 0`;
  const { won, lost } = comparison.sides[side].difference;
  const ids = [...won, ...lost];
  const [index, back] = [ids.indexOf(id), routeUrl("compare", { at: runPaths })];
  const [previous, next] = [ids[index - 1], ids[index + 1]].map((other) => {
    return index >= 0 && other && routeUrl("pair", { at: runPaths, side, id: other });
  });
  return buildRowView(rows, {
    names: [0, side].map((number, column) => {
      const { about, row } = rows[column];
      const repeat = about.repeat_count > 1 && `repeat ${row.repeat + 1} of ${about.repeat_count}`;
      return compact([comparison.sides[number].name, repeat]).join(", ");
    }),
    breadcrumbs: [
      ["Runs", routeUrl("runs")],
      [formatComparisonName(comparison), back],
    ],
    position:
      index >= 0 && `${formatNumber(index + 1)} of ${formatNumber(ids.length)} that changed`,
    links: { previous, next, back },
  });
}
