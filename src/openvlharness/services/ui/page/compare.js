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
  const { comparison, moved: changedRows } = await fetchComparison(runPaths, signal, {
    fresh: true,
  });
  const [rowsById, { sides }] = [new Map(changedRows), comparison];
  const renderRows = (ids, side) => {
    const number = sides.indexOf(side);
    const renderItem = (id) => {
      const [before, after] = [0, number].map((index) => rowsById.get(id)[index]);
      const formatPrediction = (row) => row?.prediction || "no answer";
      const answers = [
        [sides[0].name, formatPrediction(before)],
        [side.name, formatPrediction(after)],
        ["Gold", after?.gold],
      ];
      const href = routeUrl("pair", { at: runPaths, side: number, id });
      return after && renderRowItem(after, runPaths[number], href, answers, renderIcon("right"));
    };
    return h("ul.list", ids.map(renderItem));
  };
  const swapped = routeUrl("compare", { at: [...runPaths.slice(1), runPaths[0]] });
  const node = h(
    "div.page.comparison-page",
    renderToolbar(
      [["Runs", routeUrl("runs")], [formatComparisonName(comparison)]],
      renderButton(".ghost", "swap", "Swap", {
        href: swapped,
        title: "Use the next run as the baseline",
      }),
    ),
    renderComparison(comparison, { renderRows }),
  );
  const focusBy = (offset) => () => moveFocus(node, "a.item", offset);
  const keys = { j: focusBy(1), k: focusBy(-1) };
  return {
    title: formatComparisonName(comparison),
    section: "runs",
    node,
    keys,
    onMount: () => restoreRowFocus(node),
  };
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
  const [{ comparison }, ...rows] = await Promise.all([
    fetchComparison(runPaths, signal),
    ...[runPaths[0], runPaths[side]].map((at) => apiGet("row", { at, id }, signal)),
  ]);
  lastRowOpened = `${id} 0`;
  const { won, lost } = comparison.sides[side].difference;
  const ids = [...won, ...lost];
  const [index, back] = [ids.indexOf(id), routeUrl("compare", { at: runPaths })];
  const [previous, next] = [ids[index - 1], ids[index + 1]].map((other) => {
    return index >= 0 && other && routeUrl("pair", { at: runPaths, side, id: other });
  });
  return buildRowView(rows, {
    names: [0, side].map((number) => comparison.sides[number].name),
    breadcrumbs: [
      ["Runs", routeUrl("runs")],
      [formatComparisonName(comparison), back],
    ],
    position:
      index >= 0 && `${formatNumber(index + 1)} of ${formatNumber(ids.length)} that changed`,
    links: { previous, next, back },
  });
}
