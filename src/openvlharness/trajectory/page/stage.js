// A question's original pictures, one at a time, with the evidence of all its steps.

const ZOOM_HELP = "Picture. Plus and minus zoom, and the arrow keys move it.";

/** A frame that a step asked for goes among its video's others, and not after them. */
function inTimeOrder(images) {
  const sources = images.map((image, index) => {
    return image.origin.seconds == null ? index : image.name.replace(/ at \S+ s$/, "");
  });
  return images
    .map((image, index) => ({ image, source: sources.indexOf(sources[index]) }))
    .sort((a, b) => a.source - b.source || a.image.origin.seconds - b.image.origin.seconds)
    .map(({ image }) => image);
}

class Stage {
  node = h("div.stage", { role: "group", "aria-label": "Evidence" });
  #frame = h("div.frame", { tabindex: 0, role: "group", "aria-label": ZOOM_HELP });
  #zoom = new Zoom(this.#frame, () => {
    this.#sharpen();
    this.#readout.read();
  });
  #readout = new DepthReadout(this.#frame);
  #shown = null;
  #built = new Built();
  #off = new Set();
  #litStep = null;
  #spotlight = null;
  #chosenId = null;
  #originals = [];
  #leftOut = [];
  #layers = [];
  #images;

  /** `candidates` are the pictures of the question, and `layers` all the evidence on them. */
  update(candidates, layers, images) {
    const marked = new Set(layers.map((layer) => layer.original));
    const shown = candidates.filter((image) => marked.has(image) || images.url(image.image));
    this.#originals = shown.length ? inTimeOrder(shown) : candidates.slice(0, 1);
    this.#leftOut = candidates.filter((image) => !this.#originals.includes(image));
    this.#layers = layers;
    this.#images = images;
    this.#draw();
  }

  /** Sets the evidence of a step apart, turning to its picture if need be. Null ends that. */
  light(stepId) {
    if (stepId === this.#litStep) return;
    this.#litStep = stepId;
    const places = this.#layers.filter((layer) => layer.steps.includes(stepId));
    if (places.length && !places.some((layer) => layer.original === this.#chosen)) {
      this.#chosenId = places[0].original.image;
    }
    this.#draw();
  }

  get #chosen() {
    const chosen = this.#originals.find((image) => image.image === this.#chosenId);
    return chosen ?? this.#layers[0]?.original ?? this.#originals[0];
  }

  #draw() {
    const image = this.#chosen;
    if (!image) return;
    const layers = this.#layers.filter((layer) => layer.original === image);
    const revision = `${image.image} ${layers.map((layer) => layer.key)}`;
    const part = (name, build) => this.#built.get(name, revision, build);
    const drawn = part("picture", () => picture(image, layers, this.#images));
    // The frame keeps one shape, so that turning to another picture does not move the page.
    const [first] = this.#originals;
    this.#frame.style.setProperty("--shape", first.width / first.height);
    setChildren(this.#frame, drawn, this.#readout.node);
    this.#readout.update(layers);
    // A video's frames keep the zoom, so that one place can be followed through them.
    const same = this.#shown?.image === image.image || image.origin.kind === "frame";
    this.#shown = image;
    if (same) this.#sharpen();
    else this.#zoom.reset();
    setChildren(
      this.node,
      this.#frame,
      part("caption", () => this.#caption(image, layers)),
      this.#strip(image),
      layers.length && part("switches", () => this.#switches(layers)),
    );

    const isOn = ({ key }) => !this.#off.has(key);
    const lit = layers.filter(isOn).filter(({ steps }) => steps.includes(this.#litStep));
    drawn.querySelectorAll(".layer").forEach((node, index) => {
      const isLit = lit.includes(layers[index]);
      node.hidden = this.#off.has(layers[index].key);
      node.classList.toggle("lit", isLit);
      node.classList.toggle("dimmed", lit.length > 0 && !isLit);
    });
    this.#spotlight?.remove();
    const boxes = lit.flatMap(boxesOf);
    if (boxes.length) {
      const holes = boxes.map((box) => rectangle("rect", box));
      this.#spotlight = h("span.spotlight", sheet(image, holes));
      drawn.firstChild.after(this.#spotlight);
    }
  }

  /** The browser goes on showing the smaller picture until the larger one has come. */
  #sharpen() {
    const src = this.#zoom.scale > 1 && this.#images.url(this.#shown.image, "large");
    const img = this.#frame.querySelector("img");
    if (src && img && img.getAttribute("src") !== src) img.src = src;
  }

  #caption(image, layers) {
    const click = ({ target }) => {
      const on = layers.filter((layer) => !this.#off.has(layer.key));
      enlarge(target, image, on, this.#images);
    };
    return h(
      "p.caption",
      h("bdi", { title: image.name }, fileName(image)),
      h("span", `${image.width} × ${image.height}`),
      this.#zoom.controls,
      h("button.link", { type: "button", click }, "Enlarge"),
    );
  }

  #strip(chosen) {
    if (this.#originals.length + this.#leftOut.length < 2) return null;
    const ids = this.#originals.map((image) => image.image);
    const strip = this.#built.get("strip", `${ids} ${this.#layers.length}`, () => {
      const pages = this.#leftOut.every((image) => image.origin.kind === "page");
      const frames = this.#originals.every((image) => image.origin.kind === "frame");
      const noun = frames ? "frame" : pages ? "page" : "picture";
      const rest = counted(this.#leftOut.length, `other ${noun}`);
      return h(
        frames ? "div.strip.film" : "div.strip",
        { role: "group", "aria-label": frames ? "Frames" : "Pictures", keydown: stepAlongStrip },
        this.#originals.map((image, index) => this.#choice(image, index)),
        this.#leftOut.length && h("span.quiet", `${rest} not shown`),
      );
    });
    strip.querySelectorAll("button").forEach((button, index) => {
      const isChosen = ids[index] === chosen.image;
      if (isChosen && button.tabIndex < 0) requestAnimationFrame(() => centreInStrip(button));
      button.setAttribute("aria-pressed", isChosen);
      button.tabIndex = isChosen ? 0 : -1;
    });
    return strip;
  }

  #choice(image, index) {
    const click = () => {
      this.#chosenId = image.image;
      this.#draw();
    };
    const src = this.#images.url(image.image, "small");
    const marked = this.#layers.some((layer) => layer.original === image);
    const { page, seconds, kind } = image.origin;
    const label = present([
      !page && kind !== "frame" && `Picture ${index + 1}`,
      fileName(image),
      marked && "with evidence",
    ]).join(", ");
    return h(
      marked ? "button.marked" : "button",
      { type: "button", title: label, "aria-label": label, tabindex: -1, click },
      src ? h("img", { src, alt: "", loading: "lazy" }) : h("span.blank"),
      h("span", typeof seconds === "number" ? clock(seconds) : String(page ?? index + 1)),
    );
  }

  #switches(layers) {
    const toggle = (layer) => {
      const change = ({ target }) => {
        if (target.checked) this.#off.delete(layer.key);
        else this.#off.add(layer.key);
        this.#draw();
      };
      const checked = this.#off.has(layer.key) ? null : "";
      const name = layer.title || toolTitle(layer.step.body.call);
      return h(
        "label.switch",
        { "data-step": layer.step.id },
        h("input", { type: "checkbox", checked, change }),
        h("bdi", shortened(name, 40)),
        layer.kind === "guess" && h("span.quiet", "unsure"),
        layer.masks.length && h("span.quiet", "outline ·"),
        layer.depth && h("span.quiet", "point to read it ·"),
        h("span.quiet", `step ${layer.step.number}`),
      );
    };
    return h("div.switches", { role: "group", "aria-label": "Layers" }, layers.map(toggle));
  }
}

function stepAlongStrip(event) {
  const way = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
  if (!way || event.altKey || event.metaKey) return;
  event.preventDefault();
  const next = event.target[way];
  if (next?.matches("button")) {
    next.click();
    next.focus({ preventScroll: true });
  }
}

/** Not `scrollIntoView`, which would move the page too. */
function centreInStrip(button) {
  const strip = button.parentElement;
  const left = button.offsetLeft - strip.scrollLeft;
  if (left >= 0 && left + button.offsetWidth <= strip.clientWidth) return;
  strip.scrollLeft = button.offsetLeft + (button.offsetWidth - strip.clientWidth) / 2;
}
