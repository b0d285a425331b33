// Count view: draw a box around one object to count its like, then add and drop objects by hand.

const MIN_DRAG_PIXELS = 6;
const COUNT_HELP =
  "Image. The arrow keys move a box, with Shift they resize it, and Enter counts what is in it, " +
  "or adds or drops an object.";

async function loadCountView(query, signal) {
  const problem = new ErrorMessage();
  const onFiles = ([file]) =>
    uploadFile(file).then(
      ({ id }) => (location.hash = routeUrl("count", { file: id })),
      (error) => problem.show(error.message),
    );
  const file = query.get("file");
  if (!file) {
    const { input, dropzone } = renderFilePicker("a photo", onFiles);
    const node = h(
      "div.page.home-page",
      h("h1", "Count by pointing"),
      h("p.intro", "Draw a box around one object, and all that look like it are counted."),
      h("div.composer", input, problem.node, h("div.files", h("div.attachments"), dropzone)),
    );
    return { title: "Count", node, onFiles };
  }
  const path = `uploads/${encodeURIComponent(file)}`;
  const image = await apiGet(`${path}/about`, {}, signal);
  const counter = new PointCounter(image, path, problem.show);
  const node = h(
    "div.page",
    renderToolbar(
      [["Count", routeUrl("count")], [image.name]],
      renderButton(".ghost", "cross", "Start again", { click: () => counter.reset() }),
    ),
    problem.node,
    counter.node,
  );
  return { title: "Count", node, onFiles };
}

/** An image with the boxes that are counted in it. They are kept in the browser. */
class PointCounter {
  #card = h("section.answer", { "aria-live": "polite" });
  #marks = h("span.layer");
  #surface;
  #state; // the `boxes`, and how many were `added` and `dropped`; null before the first count
  #cursor = null; // the box that is being drawn, or that the keyboard moves
  #busy = false;
  #image;
  #path;
  #showError;

  constructor(image, path, showError) {
    [this.#image, this.#path, this.#showError] = [image, path, showError];
    this.#state = JSON.parse(localStorage.getItem(`ovl-count ${path}`));
    const url = (_, size) => serverUrl(`api/${path}`, { size });
    const picture = renderAnnotatedImage(image, [], { url });
    picture.append(this.#marks);
    const keydown = (event) => this.#onKeyDown(event);
    const attributes = { tabindex: 0, role: "application", "aria-label": COUNT_HELP, keydown };
    this.#surface = h("div.count-surface", { ...attributes, "--ratio": image.width / image.height }, picture);
    this.#listenForPointer(picture);
    this.node = h("div.count-layout", this.#surface, this.#card);
    this.#render();
  }

  reset() {
    this.#state = this.#cursor = null;
    this.#render();
  }

  #listenForPointer(picture) {
    const { width, height } = this.#image;
    const clamp = (fraction) => Math.max(0, Math.min(1, fraction));
    const locate = ({ x, y }) => {
      const rect = picture.getBoundingClientRect();
      return [width * clamp((x - rect.x) / rect.width), height * clamp((y - rect.y) / rect.height)];
    };
    let start = null;
    picture.addEventListener("dragstart", (event) => event.preventDefault());
    picture.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || this.#busy) return;
      [start, this.#cursor] = [event, null];
      picture.setPointerCapture(event.pointerId);
    });
    picture.addEventListener("pointermove", (event) => {
      if (!start || Math.hypot(event.x - start.x, event.y - start.y) < MIN_DRAG_PIXELS) return;
      const [[x1, y1], [x2, y2]] = [locate(start), locate(event)];
      this.#cursor = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
      this.#render();
    });
    picture.addEventListener("pointerup", (event) => {
      if (!start) return;
      start = null;
      if (this.#cursor) this.#count(this.#cursor).then(() => this.#render((this.#cursor = null)));
      else if (this.#state) this.#toggle(locate(event));
    });
  }

  #onKeyDown(event) {
    const direction = PAN_KEYS[event.key];
    if ((!direction && event.key !== "Enter") || this.#busy) return;
    event.preventDefault();
    const { width, height } = this.#image;
    const box = (this.#cursor ??= [0.45 * width, 0.45 * height, 0.55 * width, 0.55 * height]);
    if (!direction && !this.#state) return this.#count(box);
    if (!direction) return this.#toggle([(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]);
    const shift = (index) => (-direction[index % 2] * Math.max(width, height)) / 100;
    const moved = box.map((side, i) => (event.shiftKey && i < 2 ? side : side + shift(i)));
    const [left, top, right, bottom] = moved;
    const fits = left >= 0 && top >= 0 && right <= width && bottom <= height;
    if (fits && left < right && top < bottom) this.#cursor = moved;
    this.#render();
  }

  /** Counts by one more example. */
  async #count(example) {
    const like = [...(this.#state?.like ?? []), example.map(Math.round)];
    this.#showError("");
    this.#render((this.#busy = true));
    try {
      const reply = await apiPost(`${this.#path}/count`, { like });
      this.#state = { ...reply, like, added: 0, dropped: 0 };
    } catch (error) {
      this.#showError(error.message);
    }
    this.#render((this.#busy = false));
  }

  /** Drops the smallest box at a point, or else adds one of the first example's size there. */
  #toggle([x, y]) {
    const state = this.#state;
    const area = (box) => intersectionArea(box, box);
    const isHit = (box) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3];
    const [hit] = state.boxes.filter(isHit).sort((a, b) => area(a) - area(b));
    if (hit) {
      state.boxes.splice(state.boxes.indexOf(hit), 1);
      state.dropped += 1;
    } else {
      const [left, top, right, bottom] = state.like[0];
      const [dx, dy] = [(right - left) / 2, (bottom - top) / 2];
      state.boxes.push([x - dx, y - dy, x + dx, y + dy]);
      state.added += 1;
    }
    this.#render();
  }

  #render() {
    const state = this.#state;
    storeLocally(`ovl-count ${this.#path}`, state && JSON.stringify(state));
    const renderBox = (box, color) =>
      svg("g", { "--color": color }, renderRect("rect.box-halo", box), renderRect("rect.box", box));
    const boxes = (state?.boxes ?? []).map((box) => renderBox(box, PALETTE[0]));
    const cursor = this.#cursor && renderBox(this.#cursor, "#fff");
    setChildren(this.#marks, renderSvgOverlay(this.#image, boxes, cursor));
    const { name, tone, text } = this.#describe();
    this.#card.dataset.tone = tone;
    if (this.#card.dataset.text === name + text) return; // a screen reader would repeat it
    this.#card.dataset.text = name + text;
    setChildren(
      this.#card,
      h("h1.status.label", name),
      state && h("p.headline", formatNumber(state.boxes.length)),
      h("p", text),
      state && h("p.muted", "Click an object to drop or add it. Draw another box to count again with both examples."),
      state && renderCopyButton("terminal", "Copy command", () => state.command),
    );
  }

  #describe() {
    if (this.#busy) return { name: "Counting", tone: "busy", text: "This takes a few seconds." };
    if (!this.#state) return { name: "Count", tone: "idle", text: "Draw a box around one object." };
    const { added, dropped, unreliable } = this.#state;
    const edits = `You added ${added} and dropped ${dropped}.`;
    if (added || dropped) return { name: "Corrected", tone: "good", text: edits };
    if (unreliable) return { ...BASES.unchecked, text: `It may be wrong: ${unreliable}.` };
    return { ...BASES.measured, text: "Each of them looks like your example." };
  }
}
