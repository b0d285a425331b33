// A run's rows: list items, filter controls, and the detail view of one row.

const FILTERS = ["outcome", "label", "tool", "text"];

let lastRowOpened = null;

/** Focuses the row that was last opened, so that returning to a list restores the position. */
function restoreRowFocus(list) {
  [...list.querySelectorAll("a")].find((link) => link.dataset.row === lastRowOpened)?.focus();
  lastRowOpened = null;
}

function parseFilter(query) {
  return Object.fromEntries(FILTERS.map((name) => [name, query.get(name) ?? ""]));
}

/** Renders a row's list item. `answers` are `[name, text]` pairs; `trailing` goes at the right. */
function renderRowItem(row, at, href, answers, trailing) {
  const previewUrl =
    row.picture && serverUrl(`api/row/pictures/${row.picture}`, { at, size: "small" });
  const renderAnswer = ([name, text]) => text && h("span", h("span.muted", name), h("bdi", text));
  const name = row.repeat ? `${row.id}, repeat ${row.repeat + 1}` : row.id;
  const tools = row.tools.map(formatToolName);
  const details = [name, ...Object.values(row.labels), ...tools].join(" · ");
  const content = {
    preview: renderPreview(previewUrl),
    title: row.question || "(no text)",
    lines: [h("p.answers", answers.map(renderAnswer)), h("p.muted.item-meta", details)],
    badge: trailing,
  };
  return h("li", renderItemLink({ href, "data-row": `${row.id} ${row.repeat}` }, content));
}

/** Controls that filter a run's rows by outcome, category, tool and text. */
class RowFilters {
  #outcomes = h("div.segmented-control", { role: "group", "aria-label": "Outcome" });
  #fields = h("div.filter-fields");
  #cache = new RenderCache();
  #filter;
  #set;

  /** The controls mutate `filter`, and call `onChange` after each change. */
  constructor(filter, onChange) {
    this.#filter = filter;
    this.#set = (name, value) => {
      filter[name] = value;
      onChange();
    };
    this.search = h("input.field", {
      type: "search",
      value: filter.text,
      placeholder: "Search",
      "aria-label": "Search questions and answers",
      input: () => this.#set("text", this.search.value),
    });
    this.node = h("div.filters", this.#outcomes, this.#fields);
  }

  update({ counts, labels, tools }) {
    const all = Object.values(counts).reduce((sum, count) => sum + count, 0);
    const alwaysVisible = ["right", "wrong", "failed", this.#filter.outcome];
    const outcomes = [...OUTCOMES].filter(
      ([value]) => counts[value] || alwaysVisible.includes(value),
    );
    setChildren(
      this.#outcomes,
      this.#renderSegment("", "All", all),
      outcomes.map(([value, { name }]) => this.#renderSegment(value, name, counts[value] ?? 0)),
    );
    const categories = Object.entries(labels).map(([column, values]) => {
      const options = values.map((value) => renderOption(`${column}=${value}`, value));
      return h("optgroup", { label: column }, options);
    });
    const toolOptions = tools.map((tool) => renderOption(tool, formatToolName(tool)));
    setChildren(
      this.#fields,
      categories.length && this.#renderSelect("label", "Category", labels, categories),
      tools.some((tool) => tool !== "none") &&
        this.#renderSelect("tool", "Tool", tools, toolOptions),
      this.search,
    );
    if (this.search.value !== this.#filter.text) this.search.value = this.#filter.text;
  }

  #renderSegment(value, name, count) {
    const click = () => this.#set("outcome", value);
    const node = this.#cache.get(`outcome ${value}`, true, () => {
      return h("button", { type: "button", click }, `${name} `, h("span"));
    });
    node.lastChild.textContent = formatNumber(count);
    node.ariaPressed = this.#filter.outcome === value;
    return node;
  }

  #renderSelect(field, name, values, options) {
    const node = this.#cache.get(field, JSON.stringify(values), () => {
      const change = ({ target }) => this.#set(field, target.value);
      const any = renderOption("", `Any ${name.toLowerCase()}`);
      return h("select.field", { "aria-label": name, change }, any, options);
    });
    if (node.value !== this.#filter[field]) node.value = this.#filter[field];
    return node;
  }
}

async function loadRowView(query, signal) {
  const [at, filter] = [query.get("at") ?? "", parseFilter(query)];
  const key = { id: query.get("id"), repeat: query.get("repeat") };
  const reply = await apiGet("row", { at, ...key, ...filter }, signal);
  const { about, row, index, matching } = reply;
  lastRowOpened = `${row.id} ${row.repeat}`;

  const page = Math.floor((index ?? 0) / reply.per_page) + 1;
  const back = routeUrl("run", { at, ...filter, page: page > 1 && page });
  const [previous, next] = [reply.previous, reply.next].map((other) => {
    return other && routeUrl("row", { at, ...other, ...filter });
  });
  return buildRowView([reply], {
    breadcrumbs: [
      ["Runs", routeUrl("runs")],
      [`${about.benchmark} · ${formatRunName(about)}`, back],
    ],
    actions: renderSaveButton(serverUrl("api/row/report", { at, ...key })),
    position: index !== null && `${formatNumber(index + 1)} of ${formatNumber(matching)}`,
    links: { previous, next, back },
  });
}

/**
 * Builds the view of one row with its grade. `rows` has the server's reply for each run, and
 * `names` the runs' names.
 */
function buildRowView(rows, { breadcrumbs, actions, position, links, names = [] }) {
  const evidence = new EvidenceView(
    rows.map(({ about: { at }, row: { id, repeat }, pictures: imageIds }, side) => ({
      name: names[side],
      imageUrl: (image, size) => {
        const fields = { at, id, repeat, size };
        return imageIds.includes(image) ? serverUrl(`api/row/pictures/${image}`, fields) : null;
      },
    })),
  );
  evidence.update(
    rows.map((reply) => ({
      events: completeEvents(reply),
      annotation: buildGradeAnnotation(reply),
    })),
  );

  const { id } = rows[0].row;
  const renderStepButton = (iconName, label, href) =>
    renderIconButton(iconName, label, href ? { href } : { disabled: "" });
  const stepper = position && [
    renderStepButton("left", "Previous row", links.previous),
    h("span.muted.position", position),
    renderStepButton("right", "Next row", links.next),
  ];
  const node = h(
    "div.page",
    renderToolbar([...breadcrumbs, [id]], actions, stepper),
    rows.some(({ about }) => !about.saves_images) && h("p.muted", "This run kept no pictures."),
    evidence.node,
    renderKeyHints(["j k", "next and previous row"], ["Esc", "back to the list"]),
  );
  const [previous, next, back] = [links.previous, links.next, links.back].map((href) => {
    return () => href && (location.hash = href);
  });
  const keys = { j: next, ArrowRight: next, k: previous, ArrowLeft: previous, Escape: back };
  return { title: `Row ${id}`, node, keys };
}

/**
 * Returns a row's events, adding the question or answer event that an unreadable or crashed row
 * lacks.
 */
function completeEvents({ events, row }) {
  const createEvent = (id, body) => ({
    id,
    parent: null,
    member: [],
    time: events[0]?.time ?? 0,
    body,
  });
  const { status, prediction: text, error, seconds } = row;
  return compact([
    !filterBodies(events, "asked").length &&
      createEvent(-1, { type: "asked", text: row.question, images: [] }),
    events,
    !findLatestAnswer(events) &&
      createEvent(-2, { type: "answered", status, text, error, seconds }),
  ]);
}

function buildGradeAnnotation({ outcome, row, grade }) {
  const renderField = (name, text) => text && [h("dt", name), h("dd", { dir: "auto" }, text)];
  const { name, tone } = OUTCOMES.get(outcome);
  const score = grade?.score ?? grade?.proxy;
  const node = h(
    "dl.grade",
    renderField("Gold", row.gold.length > MAX_INLINE_CHARS ? renderTextBlock(row.gold) : row.gold),
    renderField("Score", outcome !== "right" && score > 0 && score.toFixed(2)),
    renderField("Why", grade?.explanation),
    Object.entries(row.labels).map(([column, value]) => renderField(toSentenceCase(column), value)),
  );
  return outcome === "failed" ? { node } : { name, tone, node };
}
