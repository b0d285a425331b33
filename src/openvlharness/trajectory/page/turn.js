// Rendering of whole turns (question, answer card, viewer, steps and usage), and the report's entry
// point, `ovlReport.mount`.

const MAX_HEADLINE_CHARS = 60; // an answer up to this length is set in large type

function describeStatus({ status, basis = "unchecked" }) {
  if (status === "answered" || basis === "not_found") return BASES[basis];
  return STATUSES[status] ?? { name: toSentenceCase(status), tone: "warn" };
}

function describeUnanswered(turn, live) {
  if (live) return { name: "Working", tone: "busy" };
  return wasKilled(turn) ? { name: "Interrupted", tone: "warn" } : { name: "Stopped", tone: "idle" };
}

/**
 * Renders a turn's status, answer, warnings and metadata. An optional `annotation`, such as a
 * grade, overrides the status's `name` and `tone` and adds a `node`. `showSource` is called with
 * the source that the user selects.
 */
function renderAnswerCard(turn, { live, annotation, images }, showSource) {
  const { answer } = turn;
  const waiting = describeUnanswered(turn, live);
  const { name, tone } = annotation?.name ? annotation : answer ? describeStatus(answer) : waiting;
  const degraded = filterBodies(turn.events, "noted").filter((noted) => noted.degraded);
  const warnings = [...new Set(degraded.map((noted) => noted.text))];
  return h(
    "section.answer",
    { "data-tone": tone, "data-basis": answer?.status === "answered" ? answer.basis : null },
    h("h2.status", name),
    answer ? renderAnswerBody(answer) : renderPendingBody(turn, live),
    answer?.error && h(answer.basis === "not_found" ? "p.prose" : "p.error-message", answer.error),
    answer?.status === "answered" &&
      renderBasis(answer, Boolean(annotation?.name), (source) =>
        renderCitation(source, showSource, images),
      ),
    annotation?.node,
    warnings.length &&
      h(
        "div.warnings",
        h("h3", answer?.text ? "This may have weakened the answer" : "Warnings"),
        h(
          "ul",
          warnings.map((text) => h("li", text)),
        ),
      ),
    (answer || !live) && renderMetadata(turn),
  );
}

function renderAnswerBody({ text, value, error, basis }) {
  const typed = value !== null && value !== undefined;
  if (!typed && !text.trim()) return !error && h("p.prose", "The model gave no answer.");
  const short = text.length <= MAX_HEADLINE_CHARS && !text.includes("\n");
  const headline =
    text.length <= MAX_HEADLINE_CHARS / 3 ? "p.prose.headline" : "p.prose.headline.medium";
  const isMarkdown = !typed && basis !== "quoted"; // a quote is the document's own text
  const content = isMarkdown && short ? renderInlineMarkup(text) : text;
  const prose =
    isMarkdown && !short
      ? renderMarkdown(text)
      : h(short ? headline : "p.prose", { dir: "auto" }, content);
  if (!typed || text.trim() === String(JSON.isRawJSON?.(value) ? value.rawJSON : value))
    return prose;
  // Omit text that is only the JSON of the value, which is rendered below.
  const isRedundant = /^\s*(```|[[{]|$)/.test(text);
  return [!isRedundant && prose, renderTextBlock(formatJson(value), "value")];
}

function renderPendingBody(turn, live) {
  if (!live && wasKilled(turn)) return h("p.prose", "The program quit before it had an answer.");
  if (!live) return h("p.prose", "The run ended before there was an answer.");
  const {
    task = "Looking for the answer",
    done,
    total,
    unit,
  } = measureLoading(turn.events).current ?? {};
  const percent = total ? Math.floor((100 * done) / total) : null;
  const bar = { role: "progressbar", "aria-label": task, "aria-valuenow": percent };
  const detail =
    unit === "pages"
      ? `${formatNumber(done)} done.`
      : total && `${percent}% of ${formatMegabytes(total)}. It is downloaded only once.`;
  return [
    h("p.prose", total ? task : `${task}…`),
    h("div.progress", { ...bar, "--fraction": total ? done / total : null }),
    total && h("p.muted", detail),
  ];
}

function renderMetadata({ answer, events, team }) {
  const calls = filterBodies(events, "model_called");
  const solvers = calls.filter((call) => call.role === "solver");
  const models = new Set((solvers.length ? solvers : calls).map((call) => call.model));
  const totalTokens = filterBodies(events, "model_replied").reduce((sum, { usage }) => {
    return sum + usage.input_tokens + usage.output_tokens;
  }, 0);
  const renderField = (name, value, title) =>
    value && h("div", h("dt", name), h("dd", { title }, value));
  return h(
    "dl.metadata",
    renderField("Model", [...models].join(", ")),
    team
      ? renderField("Team", `${team.topology}, ${pluralize(team.members.length, "member")}`)
      : renderField("Strategy", answer?.strategy, STRATEGY_DESCRIPTIONS.get(answer?.strategy)),
    renderField("Time", formatDuration(answer?.seconds ?? events.at(-1).time - events[0].time)),
    renderField("Tokens", totalTokens && formatNumber(totalTokens)),
  );
}

function renderUsageTable({ events, team }) {
  const roles = new Map();
  for (const { body, member } of events.filter((event) => event.body.type === "model_replied")) {
    const { model, usage } = body;
    const role = team && body.role === "solver" ? member.at(-1) : body.role;
    if (!roles.has(role)) roles.set(role, { models: new Set(), usages: [] });
    roles.get(role).models.add(model);
    roles.get(role).usages.push(usage);
  }
  const renderRow = ([role, { models, usages }]) => {
    const sum = (field) => usages.reduce((total, usage) => total + usage[field], 0);
    const renderSubtotal = (field, name) =>
      sum(field) && h("small", `${formatNumber(sum(field))} ${name}`);
    return h(
      "tr",
      h(
        "th",
        { scope: "row" },
        toSentenceCase(role),
        h("small", renderBreakable([...models].join(", "))),
      ),
      h("td", formatNumber(usages.length)),
      h("td", formatNumber(sum("input_tokens")), renderSubtotal("cached_tokens", "cached")),
      h("td", formatNumber(sum("output_tokens")), renderSubtotal("reasoning_tokens", "reasoning")),
      h("td", formatDuration(sum("seconds"))),
    );
  };
  const columns = ["Role", "Calls", "Tokens in", "Tokens out", "Time"];
  const head = h(
    "tr",
    columns.map((name) => h("th", { scope: "col" }, name)),
  );
  const loadingSeconds = measureLoading(events).seconds;
  if (!roles.size && loadingSeconds < 0.05) return null;
  return h(
    "section.usage",
    h("h2", "Usage"),
    roles.size && h("table", h("thead", head), h("tbody", [...roles].map(renderRow))),
    loadingSeconds >= 0.05 &&
      h("p.muted", `Downloading and loading took ${formatDuration(loadingSeconds)} in total.`),
  );
}

/**
 * Mounts a trajectory view in `root`.
 *
 *     const view = ovlReport.mount(element, { imageUrl: (id, size) => url });
 *     view.update(events, { live: true });
 *
 * `events` are all the events of one trajectory so far, as in its JSON. Call `update` again when
 * there are more: only what changed is rendered again, and open sections, the selected image and
 * hidden layers are preserved. With `live`, unfinished steps of the last turn are displayed as
 * running instead of stopped.
 *
 * `imageUrl` returns nothing for an unavailable image. It may use `size`: "small", "usual" or
 * "large".
 */
function mount(root, { imageUrl }) {
  const turns = new TrajectoryView(imageUrl);
  return {
    update(events, { live = false } = {}) {
      const nodes = turns.renderTurns(events, { live });
      setChildren(root, nodes.length ? nodes : !live && h("p.muted", "Nothing was recorded."));
    },
  };
}

/** Renders the turns of one trajectory, for a caller that lays them out itself. */
class TrajectoryView {
  #views = new RenderCache();
  #openKeys = new Set();
  #imageUrl;

  constructor(imageUrl) {
    this.#imageUrl = imageUrl;
  }

  /** Returns an element for each turn. `annotation` goes to the last one's `renderAnswerCard`. */
  renderTurns(events, { live = false, annotation } = {}) {
    const { images, turns } = parseTrajectory(events, this.#imageUrl);
    let inherited = [];
    return turns.map((turn, index) => {
      // Follow-ups inherit the images, except those of a question that was stopped.
      const inputs = turn.question?.images.length ? turn.question.images : inherited;
      if (turn.answer) inherited = inputs;
      const view = this.#views.get(
        turn.id,
        !turn.question,
        () => new TurnView(turn.question?.text, index),
      );
      const last = index === turns.length - 1;
      const state = {
        live: live && last && !turn.answer,
        annotation: last ? annotation : undefined,
      };
      view.update(turn, inputs, { images, openKeys: this.#openKeys, team: turn.team, ...state });
      return view.node;
    });
  }
}

const MAX_HEADING_CHARS = 160;
const MIN_COLLAPSED_STEPS = 4;

/** View of one turn: the question, answer card, image viewer and steps. */
class TurnView {
  #cache = new RenderCache();
  #viewer = new ImageViewer();
  #list = h("ol.steps");
  #steps = h("section", h("h2", "Steps"), this.#list);
  #details = h("div.turn-details");
  #question;

  constructor(text = "", index = 0) {
    const heading = text.length > MAX_HEADING_CHARS ? "h1.long" : "h1";
    this.#question = h(
      "header.question",
      h("p.label", index ? "Follow-up" : "Question"),
      h(heading, { dir: "auto" }, text.trim() || "(no text)"),
    );
    const highlight = (element) => {
      const step = this.node.contains(element) && element.closest("[data-step]");
      this.#viewer.highlightStep(step ? Number(step.dataset.step) : null);
    };
    this.node = h("article.turn", {
      // Not pointerover, which also fires when the page is scrolled by keyboard.
      pointermove: ({ target }) => highlight(target),
      pointerleave: () => highlight(this.node.querySelector(":focus-visible")),
      focusin: ({ target }) => highlight(target),
      focusout: ({ relatedTarget }) => highlight(relatedTarget),
    });
  }

  update(turn, inputs, context) {
    const { images, live } = context;
    const layers = [
      ...collectSourceLayers(turn.answer, images),
      ...deduplicateLayers(turn.steps.flatMap((step) => collectLayers(step, images))),
    ];
    const candidates = compact([inputs.map((id) => images.get(id)), turn.referenced]);
    const originals = new Set(candidates.map((image) => images.locateInOriginal(image).original));
    for (const layer of layers) originals.add(layer.original);
    this.#viewer.update([...originals], layers, images);

    const items = groupSimilarSteps(turn.steps).map((steps) =>
      this.#renderStepGroup(steps, context),
    );
    const cached = (name, build) => this.#cache.get(name, `${turn.events.length} ${live}`, build);
    setChildren(this.#list, items);
    setChildren(
      this.#details,
      cached("team", () => renderTeamSection(turn, context)),
      items.length && this.#steps,
      cached("usage", () => renderUsageTable(turn)),
    );
    const revision = `${turn.events.length} ${live} ${Boolean(context.annotation)}`;
    const answer = this.#cache.get("answer", revision, () =>
      renderAnswerCard(turn, context, (source) => this.#viewer.showImage(source.image)),
    );
    setChildren(
      this.node,
      this.#question,
      answer,
      originals.size && this.#viewer.node,
      this.#details,
    );
    this.node.classList.toggle("has-images", originals.size > 0);
  }

  /**
   * Renders a group of similar steps, such as a search of each video frame. In a long group, all
   * but the first are collapsed.
   */
  #renderStepGroup(steps, context) {
    const [first, ...rest] = steps.map((step) => {
      const running = context.live && !findResult(step);
      const revision = `${step.number} ${step.descendants.length} ${step.wroteCell} ${running}`;
      return this.#cache.get(step.id, revision, () => renderStep(step, context));
    });
    if (steps.length < MIN_COLLAPSED_STEPS) return [first, rest];
    const key = `series ${steps[0].id}`;
    const groupItem = this.#cache.get(key, true, () => {
      const content = renderCollapsible(context.openKeys, key, "", h("ol.steps"));
      return h(
        steps[0].nested ? "li.step.step-group.nested" : "li.step.step-group",
        h("span.marker"),
        content,
      );
    });
    const numbers = `steps ${steps[1].number} to ${steps.at(-1).number}`;
    groupItem.querySelector("summary").textContent = `${rest.length} more like it, ${numbers}`;
    setChildren(groupItem.querySelector("ol"), rest);
    return [first, groupItem];
  }
}

window.ovlReport = { mount, parse: parseLosslessJson };
