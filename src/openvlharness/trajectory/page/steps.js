// Rendering of one step: a tool call, model call, code run or note. Throughout, `context` holds the
// turn's `images` (an `ImageIndex`), `openKeys`, `team` and `live` flag.

const MAX_OBJECTS = 12;
const MAX_INLINE_CHARS = 600; // longer text is collapsed

/**
 * Renders a step as a list item. The `describe` function for its type supplies the parts: `title`,
 * `name` and `seconds` for the header, a `body` with `thumbnails` beside it, and a `footer`.
 */
function renderStep(step, context) {
  const describe = {
    tool_called: describeToolStep,
    model_called: describeModelStep,
    code_ran: describeCodeStep,
    noted: describeNoteStep,
    answered: describeMemberAnswer,
  }[step.body.type];
  const { title, name, seconds, failed, thumbnails, body, footer } = describe(step, context);
  const unfinished = title && seconds === undefined;
  const state = failed ? "failed" : unfinished ? "unfinished" : "done";
  const loadingSeconds = measureLoading(step.descendants).seconds;
  const member = step.member.length && renderMemberChip(step.member.join(" › "), context.team);
  const time = unfinished
    ? context.live
      ? "Running…"
      : "Did not finish"
    : formatDuration(seconds);
  return h(
    step.nested ? "li.step.nested" : "li.step",
    { "data-step": step.id, "data-type": step.body.type, "data-state": state, tabindex: -1 },
    h("span.marker", step.number && String(step.number)),
    title
      ? h("header", h("h3", title), member, name && h("span.name", name), h("span.time", time))
      : member,
    h("div.step-body", h("div.stack", body), thumbnails?.length && h("div.thumbnails", thumbnails)),
    footer,
    loadingSeconds >= 0.05 &&
      h("p.muted", `Includes ${formatDuration(loadingSeconds)} of downloading and loading.`),
  );
}

function describeToolStep(step, context) {
  const { call } = step.body;
  const result = findResult(step);
  const layers = collectLayers(step, context.images).filter((layer) => !layer.depth);
  const { beside, below } = renderStepImages(step, layers, context.images);
  const ocrText = call.name === "OCR_Tool" && result?.data.text;
  const runs = filterBodies(step.descendants, "code_ran");
  const summary = result && !result.error && (result.summary || truncate(result.text, 160));
  const collapsible = (key, title, content) =>
    renderCollapsible(context.openKeys, `${step.id} ${key}`, title, content);
  return {
    title: formatToolTitle(call),
    name: formatToolTitle(call) !== call.name && call.name,
    seconds: result?.seconds,
    failed: result?.error,
    thumbnails: beside,
    body: [
      summary && h("p.summary", { dir: "auto" }, summary),
      result?.error && h("p.error-message", result.error.message),
      layers.map(renderObjectList),
      typeof ocrText === "string" && ocrText && renderTextBlock(ocrText, "transcript"),
      call.problem ? renderTextBlock(call.raw) : renderArguments(call),
    ],
    footer: [
      result && renderSourceList(extractSources(call, result.data), collapsible),
      renderNotes(step),
      runs.map((run, index) => renderCodeRun(run, index, runs, collapsible)),
      below.length && h("div.figures", below),
      h(
        "div.details-group",
        result?.text && collapsible("text", "Tool output", renderTextBlock(result.text)),
        filterBodies(step.descendants, "model_replied").map((reply, index) => {
          const text = compact([reply.reasoning, reply.text, reply.error]).join("\n\n");
          const title = `Reply of the ${reply.role} (${formatDuration(reply.usage.seconds)})`;
          return text && collapsible(`reply ${index}`, title, renderTextBlock(text));
        }),
      ),
    ],
  };
}

/** Renders a step's images: crops and annotated images `beside` the text, and others `below` it. */
function renderStepImages(step, layers, images) {
  const ids = Object.values(findResult(step)?.images ?? {});
  for (const added of filterBodies(step.descendants, "image_added"))
    if (added.handle) ids.push(added.image);
  const produced = compact([...new Set(ids)].map((id) => images.get(id)));
  const crops = produced.filter((image) => image.origin.kind === "crop");
  const drawnLayers = layers.filter((layer) => layer.kind !== "crop" || !crops.length);
  const bases = new Set([
    ...drawnLayers.map((layer) => images.withoutOverlay(layer.image)),
    ...crops,
  ]);
  const others = produced.filter((image) => image.origin.kind !== "overlay" && !bases.has(image));
  return {
    beside: [...bases].map((image) => {
      const region = [0, 0, image.width, image.height];
      const imageLayers = drawnLayers.filter(
        (layer) => images.withoutOverlay(layer.image) === image,
      );
      return renderThumbnail(
        image,
        imageLayers.map((layer) => ({ ...layer, region })),
        images,
      );
    }),
    below: others.map((image) => renderThumbnail(image, [], images, "usual")),
  };
}

function renderObjectList(layer) {
  if (["text", "chart", "estimate", "crop"].includes(layer.kind)) return null;
  const more = layer.boxes.length - MAX_OBJECTS;
  const renderItem = (_, index) =>
    h(
      "li",
      h(
        "span.legend-key",
        { "--color": pickColor(layer, index) ?? "#d4d4d4" },
        { guess: "?", rejected: "×" }[layer.kind] ?? `${index + 1}`,
      ),
      h("bdi", layer.labels[index]),
      h("span.muted", { title: "Confidence" }, formatConfidence(layer, index)),
    );
  const items = layer.boxes.slice(0, MAX_OBJECTS).map(renderItem);
  return h("ul.objects", items, more > 0 && h("li.muted", `and ${formatNumber(more)} more`));
}

function renderArguments(call) {
  const title = formatToolTitle(call);
  const isInformative = ([, value]) =>
    value !== null && value !== title && !title.endsWith(`“${value}”`);
  const entries = Object.entries(call.arguments).filter(isInformative);
  const renderRow = ([name, value]) => {
    const text = typeof value === "string" ? value : formatJson(value);
    return [h("dt", name), h("dd", text.length > MAX_INLINE_CHARS ? renderTextBlock(text) : text)];
  };
  return entries.length && h("dl.arguments", entries.map(renderRow));
}

/**
 * Renders one code run. A failed attempt that was retried is collapsed: the answer did not use it.
 */
function renderCodeRun(run, index, runs, collapsible) {
  const renderSection = (name, content) => h("div.code-section", h("p.label", name), content);
  const panel = h(
    "div.code-run",
    renderSection(
      [
        h("span", runs[index - 1]?.error ? "Repaired code" : "Code"),
        h("span", formatDuration(run.seconds)),
      ],
      renderPythonCode(run.code.trimEnd()),
    ),
    run.output.trim() && renderSection("Output", renderTextBlock(run.output.trimEnd())),
    run.error &&
      !wasStopped(run) &&
      renderSection("Error", renderTextBlock(run.error.trimEnd(), "error")),
  );
  if (!run.error || index === runs.length - 1) return panel;
  const cause = truncate(run.error.trim().split("\n").at(-1), 70);
  return collapsible(`run ${index}`, `Attempt ${index + 1} failed: ${cause}`, panel);
}

function describeModelStep(step, context) {
  const reply = findResult(step);
  const title = step.wroteCell
    ? "The model writes a cell"
    : formatModelTitle(step.body.role, reply);
  if (!reply) return { title, name: step.body.model, footer: renderNotes(step) };
  const { reasoning, content } = splitReasoning(reply);
  // The next step shows the code.
  const isInline = content.length <= MAX_INLINE_CHARS && !step.wroteCell;
  const collapsible = (label, node) =>
    renderCollapsible(context.openKeys, `${step.id} ${label}`, label, node);
  return {
    title,
    name: reply.usage.input_tokens + reply.usage.output_tokens > 0 && formatTokens(reply.usage),
    seconds: reply.usage.seconds,
    failed: reply.error,
    body: [
      reply.error && h("p.error-message", reply.error),
      isInline && content && h("p.model-text", { dir: "auto" }, content),
      reply.finish === "length" &&
        renderNote({ text: "The reply was cut off at its token limit." }),
    ],
    footer: [
      renderNotes(step),
      h(
        "div.details-group",
        reasoning && collapsible("Reasoning", h("p.model-text", { dir: "auto" }, reasoning)),
        content &&
          (!isInline || content !== reply.text.trim()) &&
          collapsible("Exact reply", renderTextBlock(reply.text)),
      ),
    ],
  };
}

function formatTokens(usage) {
  return `${formatNumber(usage.input_tokens)} tokens in, ${formatNumber(usage.output_tokens)} out`;
}

function describeCodeStep(step) {
  const run = step.body;
  const footer = [renderCodeRun(run, 0, [run]), renderNotes(step)];
  return { title: "Run code", seconds: run.seconds, failed: run.error, footer };
}

function describeNoteStep({ id, body }, context) {
  if (body.kind !== "evidence") return { body: renderNote(body) };
  const title = "Evidence given to the model";
  if (body.text.length > MAX_INLINE_CHARS / 2) {
    return {
      body: renderCollapsible(
        context.openKeys,
        `${id} evidence`,
        title,
        renderTextBlock(body.text),
      ),
    };
  }
  return { body: [h("p.note", title), h("p.model-text", { dir: "auto" }, body.text)] };
}

function describeMemberAnswer({ body }) {
  return {
    title: describeStatus(body).name,
    seconds: body.seconds,
    failed: body.error,
    body: [
      body.error && h("p.error-message", body.error),
      body.text && h("p.model-text", body.text),
    ],
  };
}

function renderNotes(step) {
  // A failed call already shows its error.
  const isVisible = ({ kind }) => kind !== "tool_unavailable" || !findResult(step)?.error;
  return filterBodies(step.descendants, "noted").filter(isVisible).map(renderNote);
}

function renderNote({ text, degraded }) {
  return h(degraded ? "p.note.degraded" : "p.note", text);
}

// A search result as the web backend formats it: a title, an optional source, and detail lines.
const SEARCH_ENTRY = /^\d+\. (.*)((?:\n +.*)*)/gm;
const MAX_INLINE_SOURCES = 5;

/** Returns the search results or visited pages in the output of a web tool. */
function extractSources({ name }, data) {
  if (name === "Webpage_Visit_Tool") {
    return (data.pages ?? []).map(({ url, error, summary, evidence }) => {
      return { url, error, text: summary || evidence };
    });
  }
  if (!["Text_Search_Tool", "Image_Search_Tool"].includes(name)) return [];
  const entries = [...(data.text ?? "").matchAll(SEARCH_ENTRY)].map(([, title, rest]) => {
    const url = rest.match(/^ +Source: .*?(https?:\/\/\S+)$/m)?.[1];
    return { title, url, text: rest.replace(/^ +(Source|Image): .*/gm, "") };
  });
  if (entries.some((entry) => entry.url) || !data.urls?.length) return entries;
  return data.urls.map((url) => ({ url })); // the text is a summary that cites these URLs
}

function renderSourceList(sources, collapsible) {
  const renderList = (items) => h("ul.sources", items.map(renderSource));
  const rest = sources.slice(MAX_INLINE_SOURCES);
  return (
    sources.length && [
      renderList(sources.slice(0, MAX_INLINE_SOURCES)),
      rest.length && collapsible("sources", `${rest.length} more`, renderList(rest)),
    ]
  );
}

/** Renders one source. Only http(s) URLs become links, and the host is always displayed. */
function renderSource({ title, url = "", text, error }) {
  const parsedUrl = /^https?:\/\//i.test(url) && URL.canParse(url) && new URL(url);
  const name = h("bdi", truncate(title || url, 110));
  const link = { href: parsedUrl.href, target: "_blank", rel: "noopener noreferrer" };
  return h(
    "li",
    h("p", parsedUrl ? h("a", link, name) : name, parsedUrl && h("span.muted", parsedUrl.host)),
    text?.trim() && h("p.muted", { dir: "auto" }, truncate(text, 220)),
    error && renderNote({ text: error, degraded: true }),
  );
}
