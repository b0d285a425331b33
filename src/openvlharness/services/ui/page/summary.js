// What a run came to: its figures, its score by category, and what went wrong.

const LISTED_CATEGORIES = 24;

function runHeading(run) {
  const tile = (name, value, ...notes) =>
    h("div", h("dt", name), h("dd", h("strong", value), notes));
  const small = (text) => text && h("span.quiet", text);
  const [failed, interval] = [failedRows(run), intervalText(run)];
  const share = { "--share": run.done / (run.rows || 1), "aria-valuenow": run.done };
  const bar = {
    role: "progressbar",
    "aria-label": "Rows done",
    "aria-valuemax": run.rows,
    ...share,
  };
  return [
    h(
      "header.heading",
      h(
        "div",
        h("h1", run.benchmark, stateBadge(run)),
        h(
          "p.quiet",
          { title: run.folder },
          present([run.model, run.solver, runOrigin(run)]).join(" · "),
        ),
      ),
    ),
    run.stopped && h("p.caveats", `The run stopped early: ${run.stopped}`),
    run.error && h("p.caveats", `This run has no result: ${run.error}`),
    h(
      "dl.tiles",
      tile(
        sentence(run.metric ?? "score"),
        scoreText(run),
        small(run.interval ? `95% interval ${interval}` : interval),
        small(run.published !== null && `published: ${run.published}`),
      ),
      tile(
        "Rows",
        figures(run.done),
        run.done < run.rows && [small(`of ${figures(run.rows)}`), h("div.progress", bar)],
      ),
      tile("Failed", figures(failed)),
      tile("Tokens a row", tokensPerRow(run), small(`${figures(run.tokens)} in all`)),
      tile("Time a row", timePerRow(run)),
      run.cost !== null && tile("Cost", costText(run)),
    ),
  ];
}

/** `narrowTo(changes)` changes the rows' filter, whose category is now `label`. */
function runBreakdown({ breakdowns, failures, degradations, unjudged, tools }, label, narrowTo) {
  const category = (column, [value, { rows, score }]) => {
    const own = `${column}=${value}`;
    const click = () => narrowTo({ label: own === label ? "" : own });
    return h(
      "button.category",
      { type: "button", click, "aria-pressed": own === label, "--share": (score ?? 0) / 100 },
      h("span", h("bdi", value), " ", h("span.quiet", figures(rows))),
      h("strong", score?.toFixed(1) ?? "–"),
      h("span.progress", { "aria-hidden": "true" }),
    );
  };
  const troubles = [...Object.entries(failures), ...Object.entries(degradations)];
  if (unjudged) troubles.push(["not_judged", unjudged]);
  const line = (name, figure) => h("p.tally", h("span", name), h("span.quiet", figure));
  const trouble = ([kind, { rows, example }]) => {
    return h(
      "div",
      line(sentence(kind), counted(rows, "row")),
      h("p.quiet", shortened(example, 200)),
    );
  };
  const calls = Object.entries(tools).map(([tool, count]) => line(toolName(tool), figures(count)));
  return [
    Object.entries(breakdowns).map(([column, parts]) => {
      const listed = Object.entries(parts).slice(0, LISTED_CATEGORIES);
      const more = Object.keys(parts).length - listed.length;
      return h(
        "section",
        h("h2", `Score by ${column}`),
        listed.map((part) => category(column, part)),
        more > 0 && h("p.quiet", `and ${figures(more)} more`),
      );
    }),
    calls.length && h("section", h("h2", "Tool calls"), calls),
    troubles.length && h("section", h("h2", "What fell short"), troubles.map(trouble)),
  ];
}
