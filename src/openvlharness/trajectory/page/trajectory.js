// Trajectory model: groups the flat event list into turns and steps, and indexes their images.

const STEP_TYPES = ["model_called", "tool_called", "code_ran", "noted", "answered"];

/**
 * Parses JSON without rounding integers that are too large for a double, such as serial numbers.
 */
function parseLosslessJson(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value,
  );
}

/** Index of recorded images by id and handle. Maps crops and overlays back to their originals. */
class ImageIndex {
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

  getByHandle(handle) {
    return this.#byHandle.get(handle);
  }

  /**
   * Returns the image under an overlay. Layers are drawn here, so overlay pixels are never loaded.
   */
  withoutOverlay(image) {
    const parent = image.origin.kind === "overlay" && this.get(image.parent);
    return parent ? this.withoutOverlay(parent) : image;
  }

  /**
   * Returns the `original` that `image` was cropped from, and the `region` of it that `image`
   * covers.
   */
  locateInOriginal(image) {
    const { kind, region } = image.origin;
    const derived = kind === "overlay" || (kind === "crop" && !this.inputs.has(image.image));
    const parent = derived && this.get(image.parent);
    if (!parent) return { original: image, region: [0, 0, image.width, image.height] };
    const outer = this.locateInOriginal(parent);
    return region ? { ...outer, region: mapBoxToRegion(region, parent, outer.region) } : outer;
  }
}

/** Assigns each detection phrase a palette offset, so that two phrases get different colors. */
class ColorOffsets {
  #starts = new Map();
  #next = 0;

  add({ kind, title, boxes }) {
    if (!["objects", "guess"].includes(kind) || !boxes.length || this.#starts.has(title)) return;
    this.#starts.set(title, this.#next);
    this.#next += boxes.length;
  }

  get({ title }) {
    return this.#starts.get(title) ?? 0;
  }
}

/** Maps a box from the pixels of `image` to those of the original, of which it covers a region. */
function mapBoxToRegion(box, image, [left, top, right, bottom]) {
  const x = (value) => left + (value * (right - left)) / image.width;
  const y = (value) => top + (value * (bottom - top)) / image.height;
  return [x(box[0]), y(box[1]), x(box[2]), y(box[3])];
}

/**
 * Groups events into turns, and returns them with the index of their images.
 *
 * A turn is a question and all the events that followed it. A step is an event of one of the
 * `STEP_TYPES`, with its `descendants` at any depth. Other events do not become steps.
 */
function parseTrajectory(events, imageUrl) {
  const images = new ImageIndex(imageUrl);
  const turns = [];
  const stepByEventId = new Map();
  for (const event of events) {
    const { body } = event;
    let turn = turns.at(-1);
    if (body.type === "image_added") images.add(body);
    if (body.type === "asked") for (const id of body.images) images.inputs.add(id);
    // Questions to team members, and their answers, belong to the team's turn.
    const isTopLevel = !turn?.question || event.member.length <= turn.depth;
    const isQuestion = isTopLevel && body.type === "asked";
    if (!turn || (isQuestion && turn.question)) {
      turn = { id: event.id, question: null, events: [], steps: [], actionCount: 0, answer: null };
      Object.assign(turn, { colorOffsets: new ColorOffsets(), referenced: [] });
      turns.push(turn);
    }
    if (isQuestion) Object.assign(turn, { question: body, depth: event.member.length });
    if (body.type === "team_formed") turn.team = body;
    // Only the members' events record which video frames were sent to the model.
    if (turn.team && body.type === "asked" && body.images.length > turn.question.images.length) {
      turn.question = { ...turn.question, images: body.images };
    }
    for (const layer of body.layers ?? []) turn.colorOffsets.add(layer);
    // Looked up now, since a later conversation of the same chat gives the handles out again.
    if (body.type === "tool_called") {
      turn.referenced.push(images.getByHandle(body.call.arguments.image_id));
    }
    turn.events.push(event);

    const owner = stepByEventId.get(event.parent);
    if (isTopLevel && body.type === "answered") {
      turn.answer = body;
    } else if (turn.team && body.type === "answered") {
      continue; // rendered in the team section instead
    } else if (owner && body.type !== "tool_called") {
      owner.descendants.push(event);
      stepByEventId.set(event.id, owner);
    } else if (STEP_TYPES.includes(body.type)) {
      const step = { ...event, descendants: [], colorOffsets: turn.colorOffsets };
      if (["tool_called", "code_ran"].includes(body.type)) step.number = ++turn.actionCount;
      if (body.type === "tool_called") linkCellStep(step, owner, turn.steps);
      turn.steps.push(step);
      stepByEventId.set(event.id, step);
    }
  }
  for (const turn of turns) if (turn.team) groupStepsByMember(turn);
  return { images, turns };
}

/**
 * Marks a call made from a code cell as `nested`, and the model call before a cell as `wroteCell`.
 */
function linkCellStep(step, owner, earlierSteps) {
  step.nested = Boolean(owner?.nested) || owner?.body.call?.name === "Run_Cell";
  if (step.body.call.name !== "Run_Cell") return;
  const before = earlierSteps.findLast(({ member }) => member.join() === step.member.join());
  if (before?.body.type === "model_called") before.wroteCell = true;
}

/**
 * Reorders the interleaved steps of concurrent members, so that each member's turn is contiguous.
 */
function groupStepsByMember(turn) {
  const [turnStarts, sortKeys] = [new Map(), new Map()];
  for (const { id, member, body } of turn.events) {
    const name = member.slice(turn.depth).join();
    if (!name || !turnStarts.has(name)) turnStarts.set(name, id);
    sortKeys.set(id, turnStarts.get(name));
    if (["reported", "handed_off"].includes(body.type)) turnStarts.delete(name);
  }
  turn.steps.sort((a, b) => sortKeys.get(a.id) - sortKeys.get(b.id));
  turn.steps.filter((step) => step.number).forEach((step, index) => (step.number = index + 1));
}

/** Groups consecutive calls that differ only in their image. A failed call is never grouped. */
function groupSimilarSteps(steps) {
  const groups = [];
  let previous = null;
  for (const step of steps) {
    const { call } = step.body;
    const signature = call && [call.name, { ...call.arguments, image_id: null }, step.member];
    const key = call && !findResult(step)?.error && JSON.stringify(signature);
    if (key && key === previous) groups.at(-1).push(step);
    else groups.push([step]);
    previous = key;
  }
  return groups;
}

/** Returns the bodies of the events of one type. */
function filterBodies(events, type) {
  return events.map((event) => event.body).filter((body) => body.type === type);
}

/**
 * Returns the reply to a model call or the result of a tool call; undefined if it is unfinished.
 */
function findResult(step) {
  const type = step.body.type === "tool_called" ? "tool_returned" : "model_replied";
  const end = step.descendants.find(
    (event) => event.parent === step.id && event.body.type === type,
  );
  return end && !wasStopped(end.body) ? end.body : undefined;
}

/** Tests for cancellation, which is recorded as an error of the running step but is no failure. */
function wasStopped({ error }) {
  return (error?.message ?? error) === "stopped";
}

/** Tests for a call with no end on record. Stopping a question ends its calls; a kill does not. */
function wasKilled({ events }) {
  const count = (...types) => events.filter((event) => types.includes(event.body.type)).length;
  return count("model_called", "tool_called") > count("model_replied", "tool_returned");
}

/** Returns a step's non-empty layers, each with its region on the original image. */
function collectLayers(step, images) {
  return (findResult(step)?.layers ?? []).flatMap((layer, index) => {
    const image = images.get(layer.image);
    if (!image || !(layer.boxes.length || layer.depth || layer.replaces)) return [];
    const source = {
      key: `${step.id}.${index}`,
      step,
      image,
      colorOffset: step.colorOffsets.get(layer),
    };
    return { ...layer, ...source, ...images.locateInOriginal(image) };
  });
}

/**
 * Merges identical layers, which team members often produce, and leaves out those that were edited.
 * `steps` lists the source step ids.
 */
function deduplicateLayers(layers) {
  const distinct = new Map();
  for (const layer of layers) {
    const { original, kind, title, region, boxes, masks, depth } = layer;
    const key = JSON.stringify([
      original.image,
      kind,
      title,
      region,
      boxes,
      masks.length,
      depth?.picture,
    ]);
    for (const [otherKey, other] of layer.replaces ? distinct : []) {
      const isSameSearch = other.image === layer.image && other.title === title;
      if (isSameSearch && other.kind === kind) distinct.delete(otherKey);
    }
    if (!boxes.length && !depth) continue;
    if (!distinct.has(key)) distinct.set(key, { ...layer, steps: [] });
    distinct.get(key).steps.push(layer.step.id);
  }
  return [...distinct.values()];
}

/**
 * Returns the `seconds` spent downloading and loading, and the `current` task if one is running.
 * Overlapping tasks count once.
 */
function measureLoading(events) {
  const running = new Map();
  const spans = [];
  for (const { body, time } of events) {
    if (body.type !== "progress") continue;
    if (!running.has(body.task)) spans.push(running.set(body.task, { start: time }).get(body.task));
    Object.assign(running.get(body.task), { end: time, latest: body });
    if (body.finished) running.delete(body.task);
  }
  let [seconds, coveredUntil] = [0, -Infinity];
  for (const { start, end } of spans) {
    seconds += Math.max(0, end - Math.max(start, coveredUntil));
    coveredUntil = Math.max(coveredUntil, end);
  }
  return { seconds, current: [...running.values()].at(-1)?.latest };
}
