// From the flat list of events to questions, their steps, and the images that they name.

const STEP_TYPES = ["model_called", "tool_called", "code_ran", "noted", "answered"];

/** JSON in which a long serial number is not rounded on its way to the screen. */
function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value,
  );
}

/** Every recorded image, and the way from a crop or overlay back to the picture that it shows. */
class Images {
  #byId = new Map();
  #byHandle = new Map();
  inputs = new Set();

  constructor(url) {
    this.url = url;
  }

  add(image) {
    if (!this.#byId.get(image.image)?.handle) this.#byId.set(image.image, image);
    if (image.handle) this.#byHandle.set(image.handle, image);
  }

  get(id) {
    return this.#byId.get(id);
  }

  named(handle) {
    return this.#byHandle.get(handle);
  }

  /** The image without our drawings. An overlay's pixels are never loaded. */
  plain(image) {
    const parent = image.origin.kind === "overlay" && this.get(image.parent);
    return parent ? this.plain(parent) : image;
  }

  /** The picture that `image` was cut from, and the region of it that `image` covers. */
  placed(image) {
    const { kind, region } = image.origin;
    const derived = kind === "overlay" || (kind === "crop" && !this.inputs.has(image.image));
    const parent = derived && this.get(image.parent);
    if (!parent) return { original: image, region: [0, 0, image.width, image.height] };
    const outer = this.placed(parent);
    return region ? { ...outer, region: mapped(region, parent, outer.region) } : outer;
  }
}

/** Where in the palette each phrase's objects begin, so that two phrases do not look alike. */
class Shades {
  #starts = new Map();
  #next = 0;

  add({ kind, title, boxes }) {
    if (!["objects", "guess"].includes(kind) || !boxes.length || this.#starts.has(title)) return;
    this.#starts.set(title, this.#next);
    this.#next += boxes.length;
  }

  of({ title }) {
    return this.#starts.get(title) ?? 0;
  }
}

/** A box in the pixels of `image`, in those of a picture where `image` covers `region`. */
function mapped(box, image, [left, top, right, bottom]) {
  const x = (value) => left + (value * (right - left)) / image.width;
  const y = (value) => top + (value * (bottom - top)) / image.height;
  return [x(box[0]), y(box[1]), x(box[2]), y(box[3])];
}

/**
 * A turn is a question with all that followed it. A step is an event that stands in the turn's
 * list, with the events `under` it at any depth. Events of other types are left out.
 */
function readStory(events, imageUrl) {
  const images = new Images(imageUrl);
  const turns = [];
  const stepOf = new Map();
  for (const event of events) {
    const { body } = event;
    let turn = turns.at(-1);
    if (body.type === "image_added") images.add(body);
    if (body.type === "asked") for (const id of body.images) images.inputs.add(id);
    // A team's members are asked, and answer, within the team's own turn.
    const own = !turn?.asked || event.member.length <= turn.depth;
    const asks = own && body.type === "asked";
    if (!turn || (asks && turn.asked)) {
      turn = { id: event.id, asked: null, events: [], steps: [], actions: 0, answer: null };
      turn.shades = new Shades();
      turns.push(turn);
    }
    if (asks) Object.assign(turn, { asked: body, depth: event.member.length });
    if (body.type === "team_formed") turn.team = body;
    // Only its members know which of a video's frames they were shown.
    if (turn.team && body.type === "asked" && body.images.length > turn.asked.images.length) {
      turn.asked = { ...turn.asked, images: body.images };
    }
    for (const layer of body.layers ?? []) turn.shades.add(layer);
    turn.events.push(event);

    const owner = stepOf.get(event.parent);
    if (own && body.type === "answered") {
      turn.answer = body;
    } else if (turn.team && body.type === "answered") {
      continue; // the team's lanes show it
    } else if (owner && body.type !== "tool_called") {
      owner.under.push(event);
      stepOf.set(event.id, owner);
    } else if (STEP_TYPES.includes(body.type)) {
      const step = { ...event, under: [], shades: turn.shades };
      if (["tool_called", "code_ran"].includes(body.type)) step.number = ++turn.actions;
      if (body.type === "tool_called") relate(step, owner, turn.steps);
      turn.steps.push(step);
      stepOf.set(event.id, step);
    }
  }
  for (const turn of turns) if (turn.team) untangle(turn);
  return { images, turns };
}

/** A cell's own calls are `nested` in it, and the reply before a cell is what `wrote` it. */
function relate(step, owner, earlier) {
  step.nested = Boolean(owner?.nested) || owner?.body.call?.name === "Run_Cell";
  if (step.body.call.name !== "Run_Cell") return;
  const before = earlier.findLast(({ member }) => member.join() === step.member.join());
  if (before?.body.type === "model_called") before.wrote = true;
}

/** Members work at the same time. This puts the steps of each one's turn together. */
function untangle(turn) {
  const [began, keys] = [new Map(), new Map()];
  for (const { id, member, body } of turn.events) {
    const name = member.slice(turn.depth).join();
    if (!name || !began.has(name)) began.set(name, id);
    keys.set(id, began.get(name));
    if (["reported", "handed_off"].includes(body.type)) began.delete(name);
  }
  turn.steps.sort((a, b) => keys.get(a.id) - keys.get(b.id));
  turn.steps.filter((step) => step.number).forEach((step, index) => (step.number = index + 1));
}

/** Successive calls that differ only in their picture are one series. A failed one stands alone. */
function seriesOf(steps) {
  const series = [];
  let previous = null;
  for (const step of steps) {
    const { call } = step.body;
    const likeness = call && [call.name, { ...call.arguments, image_id: null }, step.member];
    const kind = call && !outcome(step)?.error && JSON.stringify(likeness);
    if (kind && kind === previous) series.at(-1).push(step);
    else series.push([step]);
    previous = kind;
  }
  return series;
}

function bodies(events, type) {
  return events.map((event) => event.body).filter((body) => body.type === type);
}

/** The reply to a model call, or the result of a tool call. Undefined if it has not finished. */
function outcome(step) {
  const type = step.body.type === "tool_called" ? "tool_returned" : "model_replied";
  const end = step.under.find((event) => event.parent === step.id && event.body.type === type);
  return end && !wasStopped(end.body) ? end.body : undefined;
}

/** Stopping a question is recorded as an error of whatever was running, but it is no fault. */
function wasStopped({ error }) {
  return (error?.message ?? error) === "stopped";
}

/** A step's layers that have something to draw, each with its place on the original picture. */
function layersOf(step, images) {
  return (outcome(step)?.layers ?? []).flatMap((layer, index) => {
    const image = images.get(layer.image);
    if (!image || !(layer.boxes.length || layer.depth)) return [];
    const own = { key: `${step.id}.${index}`, step, image, shade: step.shades.of(layer) };
    return { ...layer, ...own, ...images.placed(image) };
  });
}

/** Each once, with the ids of all the `steps` that found it, as a team's members often do. */
function distinctLayers(layers) {
  const distinct = new Map();
  for (const layer of layers) {
    const { original, kind, title, region, boxes, masks, depth } = layer;
    const same = JSON.stringify([
      original.image,
      kind,
      title,
      region,
      boxes,
      masks.length,
      depth?.picture,
    ]);
    if (!distinct.has(same)) distinct.set(same, { ...layer, steps: [] });
    distinct.get(same).steps.push(layer.step.id);
  }
  return [...distinct.values()];
}

/** The time spent downloading and loading. Tasks that ran side by side count once. */
function preparation(events) {
  const running = new Map();
  const spans = [];
  for (const { body, time } of events) {
    if (body.type !== "progress") continue;
    if (!running.has(body.task)) spans.push(running.set(body.task, { start: time }).get(body.task));
    Object.assign(running.get(body.task), { end: time, latest: body });
    if (body.finished) running.delete(body.task);
  }
  let [seconds, reached] = [0, -Infinity];
  for (const { start, end } of spans) {
    seconds += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  return { seconds, current: [...running.values()].at(-1)?.latest };
}
