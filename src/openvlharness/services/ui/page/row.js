// One row in the evidence view, with its grade. From a comparison, the same row of several runs.

async function rowView(query, signal) {
  const [at, filter] = [query.get("at") ?? "", filterIn(query)];
  const key = { id: query.get("id"), repeat: query.get("repeat") };
  const shown = await fromServer("row", { at, ...key, ...filter }, signal);
  const { about, row, index, matching } = shown;
  lastRowOpened = `${row.id} ${row.repeat}`;

  const page = Math.floor((index ?? 0) / shown.per_page) + 1;
  const back = address("run", { at, ...filter, page: page > 1 && page });
  const [previous, next] = [shown.previous, shown.next].map((other) => {
    return other && address("row", { at, ...other, ...filter });
  });
  return rowPage([shown], {
    trail: [
      ["Runs", address("runs")],
      [`${about.benchmark} · ${runName(about)}`, back],
    ],
    actions: saveButton(serverUrl("api/row/report", { at, ...key })),
    place: index !== null && `${figures(index + 1)} of ${figures(matching)}`,
    links: { previous, next, back },
  });
}

/** `rows` are the server's replies, one for each run, and `names` are those of the runs. */
function rowPage(rows, { trail, actions, place, links, names = [] }) {
  const evidence = new EvidenceView(
    rows.map(({ about: { at }, row: { id, repeat }, pictures }, side) => ({
      name: names[side],
      imageUrl: (image, size) => {
        const fields = { at, id, repeat, size };
        return pictures.includes(image) ? serverUrl(`api/row/pictures/${image}`, fields) : null;
      },
    })),
  );
  evidence.update(rows.map((shown) => ({ events: wholeStory(shown), mark: gradeMark(shown) })));

  const { id } = rows[0].row;
  const step = (iconName, label, href) =>
    iconButton(iconName, label, href ? { href } : { disabled: "" });
  const stepper = place && [
    step("left", "Previous row", links.previous),
    h("span.quiet.place", place),
    step("right", "Next row", links.next),
  ];
  const node = h(
    "div.page",
    toolbar([...trail, [id]], actions, stepper),
    evidence.node,
    keyHints(["j k", "next and previous row"], ["Esc", "back to the list"]),
  );
  const [previous, next, back] = [links.previous, links.next, links.back].map((href) => {
    return () => href && (location.hash = href);
  });
  const keys = { j: next, ArrowRight: next, k: previous, ArrowLeft: previous, Escape: back };
  return { title: `Row ${id}`, section: "runs", node, keys };
}

/** A row that could not be read, or that crashed, has no question or no answer in its events. */
function wholeStory({ events, row }) {
  const made = (id, body) => ({ id, parent: null, member: [], time: events[0]?.time ?? 0, body });
  const { status, prediction: text, error, seconds } = row;
  return present([
    !bodies(events, "asked").length && made(-1, { type: "asked", text: row.question, images: [] }),
    events,
    !latestAnswer(events) && made(-2, { type: "answered", status, text, error, seconds }),
  ]);
}

function gradeMark({ outcome, row, grade }) {
  const line = (name, text) => text && [h("dt", name), h("dd", { dir: "auto" }, text)];
  const { name, tone } = OUTCOMES.get(outcome);
  const merit = grade?.score ?? grade?.proxy;
  const node = h(
    "dl.grade",
    line("Gold", row.gold.length > SHORT_TEXT ? block(row.gold) : row.gold),
    line("Score", outcome !== "right" && merit > 0 && merit.toFixed(2)),
    line("Why", grade?.explanation),
    Object.entries(row.labels).map(([column, value]) => line(sentence(column), value)),
  );
  return outcome === "failed" ? { node } : { name, tone, node };
}
