// Table view: an extraction's rows as they fill, with each cell's place in its document.

async function loadTableView(query, signal) {
  const path = `tables/${encodeURIComponent(query.get("id") ?? "")}`;
  const [cache, source] = [new RenderCache(), new CellSource(signal)];
  const [status, body] = [h("p.muted", { role: "status" }), h("tbody")];
  const [problem, saved] = [new ErrorMessage(), h("div")];
  const post = (action, fields = {}) => {
    problem.show("");
    return apiPost(`${path}/${action}`, fields).catch((error) => void problem.show(error.message));
  };
  const renderAction = (action, icon, label) =>
    renderButton("", icon, label, { click: () => post(action).then(load) });
  const [stop, resume] = [renderAction("stop", "stop", "Stop"), renderAction("resume", "right", "Resume")];
  const pagination = new Pagination((to) => load((page = to)));
  const pages = h("div");
  let [page, table] = [1, null];

  async function load() {
    table = await apiGet(path, { page }, signal);
    const { matching: total, done, running, to_check: toCheck } = table;
    const progress = done < total ? `${formatNumber(done)} of ${pluralize(total, "file")} read` : pluralize(total, "file");
    status.textContent = `${progress} · ${pluralize(toCheck, "cell")} to check`;
    [stop.hidden, resume.hidden] = [!running, running || done === total];
    if (table.error) problem.show(`It stopped: ${table.error}`);
    const rows = table.rows.map((row) =>
      cache.get(row.number, true, () => new TableRow(row, table.fields, source, saveCell)).update(row),
    );
    // Moving a row would take the keyboard from one who is typing in it.
    if (!body.contains(document.activeElement)) setChildren(body, rows);
    setChildren(pages, pagination.update(table));
  }

  async function saveCell(cell) {
    const isSaved = Boolean(await post("cells", cell));
    if (isSaved) await load();
    return isSaved;
  }

  async function saveDataset() {
    const { rows, commands } = (await post("dataset")) ?? {};
    if (!rows) return;
    const text = `Saved ${pluralize(rows, "row")} that need no check. To measure, and to improve:`;
    setChildren(saved, h("div.commands", h("p", text), commands.map(renderCommand)));
    announce("Saved");
  }

  await load();
  poll(signal, 1, () => (table.running || table.done < table.matching) && load());
  const renderDownload = (format) =>
    renderButton(".ghost", "save", format, {
      href: serverUrl(`api/${path}/table.${format.toLowerCase()}`),
      download: "",
    });
  const save = renderButton("", "check", "Save as dataset", { click: saveDataset });
  const head = ["File", ...table.fields].map((name) => h("th", { scope: "col" }, name));
  const node = h(
    "div.page",
    renderToolbar([["Extract", routeUrl("extract")], [table.title]], renderDownload("CSV"), renderDownload("xlsx")),
    renderHeading(table.title, status, h("div.actions", stop, resume, save)),
    problem.node,
    saved,
    h(
      "div.table-layout",
      h("div", h("div.scroll-x", h("table.cells", h("thead", h("tr", head)), body)), pages),
      source.node,
    ),
    renderKeyHints(["Enter", "confirm or correct a cell, and go to the next that needs a check"]),
  );
  return { title: table.title, node };
}

/** One file's row. Its inputs are reused across updates, so they keep focus and typed text. */
class TableRow {
  #node;
  #inputs = new Map();
  #row;

  constructor({ number, name, file }, fields, source, saveCell) {
    const renderCell = (field) => {
      const save = async () => {
        const isSaved = await saveCell({ row: number, field, text: input.value });
        input.ariaInvalid = isSaved ? null : "true";
        if (isSaved) input.value = input.defaultValue;
        return isSaved;
      };
      const keydown = async ({ key, isComposing }) => {
        if (key === "Escape") input.value = input.defaultValue;
        if (key !== "Enter" || isComposing || !(await save())) return;
        this.#node.parentElement.querySelector("input.doubtful")?.focus();
      };
      const input = h("input", {
        "aria-label": `${field} of ${name}`,
        dir: "auto",
        focus: () => source.show(file, this.#row.cells[field]),
        blur: () => input.value !== input.defaultValue && save(),
        keydown,
      });
      this.#inputs.set(field, input);
      return h("td", input);
    };
    this.#node = h("tr", h("th", { scope: "row", title: name }, h("bdi", name)), fields.map(renderCell));
  }

  update(row) {
    this.#row = row;
    for (const [field, input] of this.#inputs) {
      const cell = row.cells[field];
      if (input.value === input.defaultValue) input.value = cell?.text ?? "";
      input.defaultValue = cell?.text ?? "";
      [input.disabled, input.placeholder] = [!cell, cell ? "none" : "…"];
      input.className = cell?.doubt ? "doubtful" : cell?.corrected ? "corrected" : "";
      input.title = cell?.doubt ? `Check: ${cell.doubt}` : "";
    }
    return this.#node;
  }
}

/** The panel that shows the selected cell's page, with its place marked. */
class CellSource {
  #viewer = new ImageViewer();
  #caption = h("p", { dir: "auto" }, "Select a cell to see where its value is printed.");
  #latestRequest = 0;
  #signal;
  node = h("aside.cell-source", { "aria-label": "Source" }, this.#caption);

  constructor(signal) {
    this.#signal = signal;
  }

  async show(file, { source, doubt }) {
    const [request, page] = [++this.#latestRequest, source?.page];
    const image = await apiGet(`uploads/${file}/about`, { page }, this.#signal).catch(() => null);
    if (request !== this.#latestRequest || !image) return;
    const quote = source?.quote ? `Printed: “${source.quote}”` : "No place was found for it.";
    this.#caption.textContent = doubt ? `Check: ${doubt}` : quote;
    this.#caption.className = doubt ? "warnings" : "";
    const images = new ImageIndex((_, size) => serverUrl(`api/uploads/${file}`, { page, size }));
    images.add(image);
    const layers = collectSourceLayers({ sources: [{ ...source, image: image.image }] }, images);
    for (const layer of layers) layer.key += source?.box;
    this.#viewer.update([image], layers, images);
    setChildren(this.node, this.#caption, this.#viewer.node);
  }
}
