// One step of a question. `page` has the `images`, the `opened` folds, and whether it is `live`.

const LISTED_OBJECTS = 12;
const SHORT_TEXT = 600; // a longer reply is folded

function stepItem(step, page) {
  const draw = {
    tool_called: toolStep,
    model_called: modelStep,
    code_ran: codeStep,
    noted: noteStep,
    answered: memberAnswerStep,
  }[step.body.type];
  const { title, name, seconds, failed, pictures, lead, rest } = draw(step, page);
  const unfinished = title && seconds === undefined;
  const state = failed ? "failed" : unfinished ? "unfinished" : "done";
  const prepared = preparation(step.under).seconds;
  const member = step.member.length && memberChip(step.member.join(" › "), page.team);
  const time = unfinished ? (page.live ? "Running…" : "Did not finish") : duration(seconds);
  return h(
    step.nested ? "li.step.nested" : "li.step",
    { "data-step": step.id, "data-type": step.body.type, "data-state": state, tabindex: -1 },
    h("span.marker", step.number && String(step.number)),
    title
      ? h("header", h("h3", title), member, name && h("span.name", name), h("span.time", time))
      : member,
    h("div.lead", h("div.stack", lead), pictures?.length && h("div.thumbnails", pictures)),
    rest,
    prepared >= 0.05 && h("p.quiet", `Includes ${duration(prepared)} of downloading and loading.`),
  );
}

function toolStep(step, page) {
  const { call } = step.body;
  const result = outcome(step);
  const layers = layersOf(step, page.images).filter((layer) => !layer.depth);
  const { beside, below } = stepPictures(step, layers, page.images);
  const read = call.name === "OCR_Tool" && result?.data.text;
  const runs = bodies(step.under, "code_ran");
  const summary = result && !result.error && (result.summary || shortened(result.text, 160));
  const folded = (key, title, content) => fold(page.opened, `${step.id} ${key}`, title, content);
  return {
    title: toolTitle(call),
    name: toolTitle(call) !== call.name && call.name,
    seconds: result?.seconds,
    failed: result?.error,
    pictures: beside,
    lead: [
      summary && h("p.summary", { dir: "auto" }, summary),
      result?.error && h("p.problem", result.error.message),
      layers.map(objectList),
      typeof read === "string" && read && block(read, "transcript"),
      call.problem ? block(call.raw) : argumentList(call),
    ],
    rest: [
      result && sourceList(sourcesOf(call, result.data), folded),
      notes(step),
      runs.map((run, index) => codeRun(run, index, runs, folded)),
      below.length && h("div.figures", below),
      h(
        "div.folds",
        result?.text && folded("text", "Tool output", block(result.text)),
        bodies(step.under, "model_replied").map((reply, index) => {
          const text = present([reply.reasoning, reply.text, reply.error]).join("\n\n");
          const title = `What the ${reply.role} wrote (${duration(reply.usage.seconds)})`;
          return text && folded(`reply ${index}`, title, block(text));
        }),
      ),
    ],
  };
}

/** Crops and drawn-on pictures go beside the text. Pictures in their own right go below it. */
function stepPictures(step, layers, images) {
  const ids = Object.values(outcome(step)?.images ?? {});
  for (const added of bodies(step.under, "image_added")) if (added.handle) ids.push(added.image);
  const made = present([...new Set(ids)].map((id) => images.get(id)));
  const crops = made.filter((image) => image.origin.kind === "crop");
  const drawn = layers.filter((layer) => layer.kind !== "crop" || !crops.length);
  const bases = new Set([...drawn.map((layer) => images.plain(layer.image)), ...crops]);
  const others = made.filter((image) => image.origin.kind !== "overlay" && !bases.has(image));
  return {
    beside: [...bases].map((image) => {
      const region = [0, 0, image.width, image.height];
      const own = drawn.filter((layer) => images.plain(layer.image) === image);
      return thumbnail(
        image,
        own.map((layer) => ({ ...layer, region })),
        images,
      );
    }),
    below: others.map((image) => thumbnail(image, [], images, "usual")),
  };
}

function objectList(layer) {
  if (layer.kind === "text" || layer.kind === "crop") return null;
  const more = layer.boxes.length - LISTED_OBJECTS;
  const item = (_, index) =>
    h(
      "li",
      h(
        "span.key",
        { "--colour": colour(layer, index) },
        layer.kind === "guess" ? "?" : `${index + 1}`,
      ),
      h("bdi", layer.labels[index]),
      h("span.quiet", { title: "Confidence" }, confidence(layer, index)),
    );
  const items = layer.boxes.slice(0, LISTED_OBJECTS).map(item);
  return h("ul.objects", items, more > 0 && h("li.quiet", `and ${figures(more)} more`));
}

function argumentList(call) {
  const title = toolTitle(call);
  const isNews = ([, value]) => value !== null && value !== title && !title.endsWith(`“${value}”`);
  const entries = Object.entries(call.arguments).filter(isNews);
  const row = ([name, value]) => {
    const text = typeof value === "string" ? value : written(value);
    return [h("dt", name), h("dd", text.length > SHORT_TEXT ? block(text) : text)];
  };
  return entries.length && h("dl.arguments", entries.map(row));
}

/** An attempt that failed and was repaired is folded, since the answer does not rest on it. */
function codeRun(run, index, runs, folded) {
  const part = (name, content) => h("div.part", h("p.label", name), content);
  const panel = h(
    "div.run",
    part(
      [
        h("span", runs[index - 1]?.error ? "Repaired code" : "Code"),
        h("span", duration(run.seconds)),
      ],
      codeBlock(run.code.trimEnd()),
    ),
    run.output.trim() && part("Output", block(run.output.trimEnd())),
    run.error && !wasStopped(run) && part("Error", block(run.error.trimEnd(), "error")),
  );
  if (!run.error || index === runs.length - 1) return panel;
  const cause = shortened(run.error.trim().split("\n").at(-1), 70);
  return folded(`run ${index}`, `Attempt ${index + 1} failed: ${cause}`, panel);
}

function modelStep(step, page) {
  const reply = outcome(step);
  const title = step.wrote ? "The model writes a cell" : modelTitle(step.body.role, reply);
  if (!reply) return { title, name: step.body.model, rest: notes(step) };
  const { reasoning, said } = takenApart(reply);
  const short = said.length <= SHORT_TEXT && !step.wrote; // the next step shows the cell
  const folded = (title, content) => fold(page.opened, `${step.id} ${title}`, title, content);
  return {
    title,
    name: reply.usage.input_tokens + reply.usage.output_tokens > 0 && tokens(reply.usage),
    seconds: reply.usage.seconds,
    failed: reply.error,
    lead: [
      reply.error && h("p.problem", reply.error),
      short && said && h("p.said", { dir: "auto" }, said),
      reply.finish === "length" && note({ text: "The reply was cut off at its token limit." }),
    ],
    rest: [
      notes(step),
      h(
        "div.folds",
        reasoning && folded("Reasoning", h("p.said", { dir: "auto" }, reasoning)),
        said && (!short || said !== reply.text.trim()) && folded("Exact reply", block(reply.text)),
      ),
    ],
  };
}

function tokens(usage) {
  return `${figures(usage.input_tokens)} tokens in, ${figures(usage.output_tokens)} out`;
}

function codeStep(step) {
  const run = step.body;
  const rest = [codeRun(run, 0, [run]), notes(step)];
  return { title: "Run code", seconds: run.seconds, failed: run.error, rest };
}

function noteStep({ id, body }, page) {
  if (body.kind !== "evidence") return { lead: note(body) };
  const title = "Evidence given to the model";
  if (body.text.length > SHORT_TEXT / 2) {
    return { lead: fold(page.opened, `${id} evidence`, title, block(body.text)) };
  }
  return { lead: [h("p.note", title), h("p.said", { dir: "auto" }, body.text)] };
}

function memberAnswerStep({ body }) {
  return {
    title: statusOf(body).name,
    seconds: body.seconds,
    failed: body.error,
    lead: [body.error && h("p.problem", body.error), body.text && h("p.said", body.text)],
  };
}

function notes(step) {
  // A failed call shows its error already.
  const shown = ({ kind }) => kind !== "tool_unavailable" || !outcome(step)?.error;
  return bodies(step.under, "noted").filter(shown).map(note);
}

function note({ text, degraded }) {
  return h(degraded ? "p.note.degraded" : "p.note", text);
}
