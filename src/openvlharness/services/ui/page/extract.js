// Extract view: the form that starts an extraction, and the list of earlier ones.

const FIELDS_STORAGE_KEY = "ovl-fields";

async function loadExtractView(query, signal) {
  const limit = Number(query.get("limit")) || 50;
  const [composer, { tables, more }] = await Promise.all([
    getComposer(),
    apiGet("tables", { limit }, signal),
  ]);
  const problem = new ErrorMessage();
  const files = new AttachmentList("ovl-extract files", composer.uploadLimit, problem.show);
  const onFiles = (chosen) => files.add(chosen);
  const { input, dropzone } = renderFilePicker("receipts, forms or invoices", onFiles);
  const fields = h("input.field", {
    value: localStorage.getItem(FIELDS_STORAGE_KEY) ?? "merchant, date:date, total:money",
    spellcheck: "false",
    "aria-describedby": "field-help",
    input: () => storeLocally(FIELDS_STORAGE_KEY, fields.value),
  });

  function submit(event) {
    event.preventDefault();
    if (files.isEmpty) return problem.show("Add some files first.");
    sendForm(form, problem, async () => {
      const body = { fields: fields.value, choice: composer.defaultChoice };
      const uploads = await files.getUploadIds();
      const { table } = await apiPost("tables", { ...body, uploads });
      files.removeUploads(uploads);
      location.hash = routeUrl("table", { id: table });
    });
  }

  const form = h(
    "form.composer",
    { submit, "aria-label": "Extract" },
    input,
    problem.node,
    h("div.files", files.node, dropzone),
    h(
      "div.input-row",
      h("label.field-label", "Fields", fields),
      renderButton(".primary", "up", "Extract", { type: "submit" }),
    ),
    h(
      "p.muted",
      { id: "field-help" },
      "Separate them by commas. A type may follow a colon: date, money, number, integer, bool, or " +
        "choices such as Paid|Open.",
    ),
  );
  const node = h(
    "div.page.home-page",
    h("h1", "Turn documents into a table"),
    h("p.intro", "One row for each file. Each value points at its place on the page."),
    form,
    tables.length && [h("h2", "Earlier tables"), h("ul.list", tables.map(renderTableItem))],
    more && renderButton(".ghost", "down", "Show more", { href: `#/extract?limit=${2 * limit}` }),
  );
  return { title: "Extract", node, onFiles };
}

function renderTableItem({ id, title, updated }) {
  const remove = () =>
    confirm(`Delete “${truncate(title, 80)}”, with its files and corrections?`) &&
    apiPost(`tables/${id}/delete`, {}).then(renderCurrentRoute, showErrorDialog);
  const when = formatRunDateAndTag({ created: 1000 * updated });
  return h(
    "li.with-actions",
    renderItemLink({ href: routeUrl("table", { id }) }, { title, lines: h("p.muted", when) }),
    renderIconButton("trash", `Delete ${truncate(title, 40)}`, { click: remove }),
  );
}
