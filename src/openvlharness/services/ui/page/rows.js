// A run's rows as a list, and the controls that filter it.

const FILTERS = ["outcome", "label", "tool", "text"];

let lastRowOpened = null;

/** So that coming back to a list finds the place again. */
function returnToRow(list) {
  [...list.querySelectorAll("a")].find((link) => link.dataset.row === lastRowOpened)?.focus();
  lastRowOpened = null;
}

function filterIn(query) {
  return Object.fromEntries(FILTERS.map((name) => [name, query.get(name) ?? ""]));
}

/** `answers` are `[name, text]` pairs, and `end` stands at the right. */
function rowItem(row, at, href, answers, end) {
  const cover = row.picture && serverUrl(`api/row/pictures/${row.picture}`, { at, size: "small" });
  const answer = ([name, text]) => text && h("span", h("span.quiet", name), h("bdi", text));
  const name = row.repeat ? `${row.id}, repeat ${row.repeat + 1}` : row.id;
  const about = [name, ...Object.values(row.labels), ...row.tools.map(toolName)];
  return h(
    "li",
    h(
      "a.item",
      { href, "data-row": `${row.id} ${row.repeat}` },
      smallPicture(cover),
      h(
        "div.words",
        h("p.asked", { dir: "auto" }, row.question || "(no text)"),
        h("p.answers", answers.map(answer)),
        h("p.quiet.about", about.join(" · ")),
      ),
      end,
    ),
  );
}

class Filters {
  #outcomes = h("div.segments", { role: "group", "aria-label": "Outcome" });
  #menus = h("div.menus");
  #built = new Built();
  #filter;
  #set;

  /** `changed` follows each change to `filter`. */
  constructor(filter, changed) {
    this.#filter = filter;
    this.#set = (name, value) => {
      filter[name] = value;
      changed();
    };
    this.search = h("input.field", {
      type: "search",
      value: filter.text,
      placeholder: "Search",
      "aria-label": "Search questions and answers",
      input: () => this.#set("text", this.search.value),
    });
    this.node = h("div.filters", this.#outcomes, this.#menus);
  }

  update({ counts, labels, tools }) {
    const all = Object.values(counts).reduce((sum, count) => sum + count, 0);
    const usual = ["right", "wrong", "failed", this.#filter.outcome];
    const outcomes = [...OUTCOMES].filter(([value]) => counts[value] || usual.includes(value));
    setChildren(
      this.#outcomes,
      this.#segment("", "All", all),
      outcomes.map(([value, { name }]) => this.#segment(value, name, counts[value] ?? 0)),
    );
    const categories = Object.entries(labels).map(([column, values]) => {
      const options = values.map((value) => option(`${column}=${value}`, value));
      return h("optgroup", { label: column }, options);
    });
    const used = tools.map((tool) => option(tool, toolName(tool)));
    setChildren(
      this.#menus,
      categories.length && this.#menu("label", "Category", labels, categories),
      tools.some((tool) => tool !== "none") && this.#menu("tool", "Tool", tools, used),
      this.search,
    );
    if (this.search.value !== this.#filter.text) this.search.value = this.#filter.text;
  }

  #segment(value, name, count) {
    const click = () => this.#set("outcome", value);
    const node = this.#built.get(`outcome ${value}`, true, () => {
      return h("button", { type: "button", click }, `${name} `, h("span"));
    });
    node.lastChild.textContent = figures(count);
    node.ariaPressed = this.#filter.outcome === value;
    return node;
  }

  #menu(field, name, values, options) {
    const node = this.#built.get(field, JSON.stringify(values), () => {
      const change = ({ target }) => this.#set(field, target.value);
      const any = option("", `Any ${name.toLowerCase()}`);
      return h("select.field", { "aria-label": name, change }, any, options);
    });
    if (node.value !== this.#filter[field]) node.value = this.#filter[field];
    return node;
  }
}
