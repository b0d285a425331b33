// Image viewer: shows a question's original images one at a time, with the layers of all its steps,
// zoom and pan.

const MAX_ZOOM = 16;
const ZOOM_STEP = 1.5;
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

/**
 * Pan and zoom controller. It resizes the image instead of scaling it with a transform, so that
 * strokes and labels keep their size.
 */
class PanZoom {
  #viewport;
  #onChange;
  #scale = 1;
  #center = [0.5, 0.5]; // the image point at the viewport's center, as fractions
  #pointers = new Map();
  #zoomOutButton = this.#renderButton("Zoom out", "−", () => this.#zoomBy(1 / ZOOM_STEP));
  #fitButton = this.#renderButton("Show the whole image", "Fit", () => this.reset());
  #zoomInButton = this.#renderButton("Zoom in", "+", () => this.#zoomBy(ZOOM_STEP));
  controls = h(
    "span.zoom",
    { role: "group", "aria-label": "Zoom" },
    this.#zoomOutButton,
    this.#fitButton,
    this.#zoomInButton,
  );

  /** `viewport` contains one `.annotated-image`. `onChange` is called after each pan or zoom. */
  constructor(viewport, onChange) {
    this.#viewport = viewport;
    this.#onChange = onChange;
    const release = ({ pointerId }) => this.#pointers.delete(pointerId);
    viewport.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    viewport.addEventListener("keydown", (event) => this.#onKeyDown(event));
    viewport.addEventListener("dragstart", (event) => event.preventDefault());
    viewport.addEventListener("dblclick", ({ x, y }) => {
      this.#zoomBy(this.#scale < 8 ? 2.5 : 0, [x, y]);
    });
    viewport.addEventListener("pointerdown", ({ pointerId, button, x, y }) => {
      if (button !== 0) return;
      this.#pointers.set(pointerId, [x, y]);
      viewport.setPointerCapture(pointerId);
    });
    viewport.addEventListener("pointermove", (event) => this.#onPointerMove(event));
    viewport.addEventListener("pointerup", release);
    viewport.addEventListener("pointercancel", release);
  }

  get scale() {
    return this.#scale;
  }

  reset() {
    this.#applyTransform(1, [0.5, 0.5]);
  }

  /** Zooms a tall page to the viewport's width, around a point given as fractions of the page. */
  fitWidthAround(point) {
    const [width] = this.#imageSizeAt(1);
    const scale = Math.min(MAX_ZOOM, this.#viewport.clientWidth / width);
    if (scale > ZOOM_STEP) this.#applyTransform(scale, point);
  }

  #renderButton(label, text, click) {
    return h("button", { type: "button", "aria-label": label, title: label, click }, text);
  }

  /** The wheel scrolls the page until the image is zoomed. A trackpad pinch sets `ctrlKey`. */
  #onWheel(event) {
    if (!event.ctrlKey && !event.metaKey && this.#scale === 1) return;
    event.preventDefault();
    const delta = Math.max(-30, Math.min(30, event.deltaY * (event.deltaMode ? 16 : 1)));
    this.#zoomBy(Math.exp(-delta / 100), [event.x, event.y]);
  }

  #onKeyDown(event) {
    const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP, 0: 0 }[event.key];
    const direction = this.#scale > 1 && PAN_KEYS[event.key];
    if ((factor === undefined && !direction) || event.ctrlKey || event.metaKey || event.altKey)
      return;
    event.preventDefault();
    if (direction) this.#panBy(direction.map((sign) => (sign * this.#viewport.clientWidth) / 8));
    else this.#zoomBy(factor);
  }

  #onPointerMove({ pointerId, x, y }) {
    const from = this.#pointers.get(pointerId);
    if (!from) return;
    const [, other] = [...this.#pointers].find(([id]) => id !== pointerId) ?? [];
    this.#pointers.set(pointerId, [x, y]);
    if (!other) return this.#panBy([x - from[0], y - from[1]]);
    const distance = ([a, b]) => Math.hypot(a - other[0], b - other[1]) || 1;
    this.#zoomBy(distance([x, y]) / distance(from), other);
  }

  #panBy(shift) {
    const size = this.#imageSizeAt(this.#scale);
    this.#applyTransform(
      this.#scale,
      this.#center.map((fraction, axis) => fraction - shift[axis] / size[axis]),
    );
  }

  /** Zooms by `factor`, keeping the screen point `anchor` fixed. */
  #zoomBy(factor, anchor) {
    const scale = Math.max(1, Math.min(MAX_ZOOM, this.#scale * factor));
    const { x, y, width, height } = this.#viewport.getBoundingClientRect();
    const offset = anchor ? [anchor[0] - x - width / 2, anchor[1] - y - height / 2] : [0, 0];
    const [before, after] = [this.#imageSizeAt(this.#scale), this.#imageSizeAt(scale)];
    this.#applyTransform(
      scale,
      this.#center.map(
        (fraction, axis) => fraction + offset[axis] / before[axis] - offset[axis] / after[axis],
      ),
    );
  }

  #imageSizeAt(scale) {
    const { width, height } = this.#viewport
      .querySelector(".annotated-image")
      .getBoundingClientRect();
    return [width, height].map((side) => (side * scale) / this.#scale);
  }

  #applyTransform(scale, center) {
    const viewportSize = [this.#viewport.clientWidth, this.#viewport.clientHeight];
    const size = scale > 1 && this.#imageSizeAt(scale);
    this.#center = center.map((fraction, axis) => {
      const margin = size ? Math.min(0.5, viewportSize[axis] / size[axis] / 2) : 0.5;
      return Math.max(margin, Math.min(1 - margin, fraction));
    });
    this.#scale = scale;
    const [x, y] = this.#center;
    for (const [name, value] of Object.entries({ zoom: scale, "center-x": x, "center-y": y })) {
      this.#viewport.style.setProperty(`--${name}`, value);
    }
    this.#viewport.classList.toggle("zoomed", scale > 1);
    this.#fitButton.textContent = scale > 1 ? `${scale.toFixed(1)}×` : "Fit";
    this.#onChange();
  }
}

const ZOOM_HELP = "Image. Plus and minus zoom, and the arrow keys move it.";

/** Sorts each video's frames by time, so that a frame that a step requested is not listed last. */
function sortFramesByTime(images) {
  const sources = images.map((image, index) => {
    return image.origin.seconds == null ? index : image.name.replace(/ at \S+ s$/, "");
  });
  return images
    .map((image, index) => ({ image, source: sources.indexOf(sources[index]) }))
    .sort((a, b) => a.source - b.source || a.image.origin.seconds - b.image.origin.seconds)
    .map(({ image }) => image);
}

/** Viewer of a turn's original images, with a thumbnail strip and a toggle for each layer. */
class ImageViewer {
  node = h("div.viewer", { role: "group", "aria-label": "Evidence" });
  #viewport = h("div.viewport", { tabindex: 0, role: "group", "aria-label": ZOOM_HELP });
  #zoom = new PanZoom(this.#viewport, () => {
    this.#loadLargeImage();
    this.#depthTooltip.refresh();
  });
  #depthTooltip = new DepthTooltip(this.#viewport);
  #displayed = null;
  #cache = new RenderCache();
  #hiddenLayers = new Set();
  #highlightedStep = null;
  #spotlight = null;
  #shownQuote = null;
  #selectedId = null;
  #originals = [];
  #omitted = [];
  #layers = [];
  #images;

  /** Sets the question's images (`candidates`) and all the `layers` drawn on them. */
  update(candidates, layers, images) {
    const annotated = new Set(layers.map((layer) => layer.original));
    const available = candidates.filter((image) => annotated.has(image) || images.url(image.image));
    this.#originals = available.length ? sortFramesByTime(available) : candidates.slice(0, 1);
    this.#omitted = candidates.filter((image) => !this.#originals.includes(image));
    this.#layers = layers;
    this.#images = images;
    this.#render();
  }

  /** Highlights a step's layers, switching to their image if needed. Null clears the highlight. */
  highlightStep(stepId) {
    if (stepId === this.#highlightedStep) return;
    this.#highlightedStep = stepId;
    const stepLayers = this.#layers.filter((layer) => layer.steps.includes(stepId));
    if (stepLayers.length && !stepLayers.some((layer) => layer.original === this.#selected)) {
      this.#selectedId = stepLayers[0].original.image;
    }
    this.#render();
  }

  /** Switches to the image with this id, and scrolls it into view. */
  showImage(id) {
    this.#selectedId = id;
    this.#render();
    this.node.scrollIntoView({ block: "nearest" });
  }

  get #selected() {
    const selected = this.#originals.find((image) => image.image === this.#selectedId);
    return selected ?? this.#layers[0]?.original ?? this.#originals[0];
  }

  #render() {
    const image = this.#selected;
    if (!image) return;
    const layers = this.#layers.filter((layer) => layer.original === image && isDrawn(layer));
    const revision = `${image.image} ${layers.map((layer) => layer.key)}`;
    const cached = (name, build) => this.#cache.get(name, revision, build);
    const rendered = cached("image", () => renderAnnotatedImage(image, layers, this.#images));
    // The aspect ratio is fixed, so that switching images causes no layout shift.
    const [first] = this.#originals;
    this.#viewport.style.setProperty("--viewport-ratio", first.width / first.height);
    setChildren(this.#viewport, rendered, this.#depthTooltip.node);
    this.#depthTooltip.update(layers);
    // Video frames keep the zoom, so that one region can be followed across them.
    const keepZoom = this.#displayed?.image === image.image || image.origin.kind === "frame";
    this.#displayed = image;
    if (keepZoom) this.#loadLargeImage();
    else this.#zoom.reset();
    this.#showQuote(image, layers, keepZoom);
    setChildren(
      this.node,
      this.#viewport,
      cached("caption", () => this.#renderCaption(image, layers)),
      this.#renderStrip(image),
      layers.length && cached("toggles", () => this.#renderLayerToggles(layers)),
    );

    const isVisible = ({ key }) => !this.#hiddenLayers.has(key);
    const highlighted = layers
      .filter(isVisible)
      .filter(({ steps }) => steps.includes(this.#highlightedStep));
    rendered.querySelectorAll(".layer").forEach((node, index) => {
      const isHighlighted = highlighted.includes(layers[index]);
      node.hidden = this.#hiddenLayers.has(layers[index].key);
      node.classList.toggle("highlighted", isHighlighted);
      node.classList.toggle("dimmed", highlighted.length > 0 && !isHighlighted);
    });
    this.#spotlight?.remove();
    const boxes = highlighted.flatMap(mapLayerBoxes);
    if (boxes.length) {
      const holes = boxes.map((box) => renderRect("rect", box));
      this.#spotlight = h("span.spotlight", renderSvgOverlay(image, holes));
      rendered.firstChild.after(this.#spotlight);
    }
  }

  /** Once for each quote, zooms to it and hides the boxes of the other text, which would cover it. */
  #showQuote(image, layers, isSameImage) {
    const source = layers.find((layer) => layer.kind === "source");
    if (!source || (isSameImage && source.key === this.#shownQuote)) return;
    this.#shownQuote = source.key;
    const [left, top, right, bottom] = source.boxes[0];
    const point = [(left + right) / 2 / image.width, (top + bottom) / 2 / image.height];
    requestAnimationFrame(() => this.#displayed === image && this.#zoom.fitWidthAround(point));
    for (const layer of layers) if (layer.kind === "text") this.#hiddenLayers.add(layer.key);
  }

  /** Swaps in the large image when zoomed. The browser shows the small one until it has loaded. */
  #loadLargeImage() {
    const src = this.#zoom.scale > 1 && this.#images.url(this.#displayed.image, "large");
    const img = this.#viewport.querySelector("img");
    if (src && img && img.getAttribute("src") !== src) img.src = src;
  }

  #renderCaption(image, layers) {
    const click = ({ target }) => {
      const visible = layers.filter((layer) => !this.#hiddenLayers.has(layer.key));
      openLightbox(target, image, visible, this.#images);
    };
    return h(
      "p.caption",
      h("bdi", { title: image.name }, formatFileName(image)),
      h("span", `${image.width} × ${image.height}`),
      this.#zoom.controls,
      h("button.link", { type: "button", click }, "Enlarge"),
    );
  }

  #renderStrip(selected) {
    if (this.#originals.length + this.#omitted.length < 2) return null;
    const ids = this.#originals.map((image) => image.image);
    const strip = this.#cache.get("strip", `${ids} ${this.#layers.length}`, () => {
      const allPages = this.#omitted.every((image) => image.origin.kind === "page");
      const allFrames = this.#originals.every((image) => image.origin.kind === "frame");
      const noun = allFrames ? "frame" : allPages ? "page" : "image";
      const rest = pluralize(this.#omitted.length, `other ${noun}`);
      return h(
        allFrames ? "div.thumbnail-strip.filmstrip" : "div.thumbnail-strip",
        { role: "group", "aria-label": allFrames ? "Frames" : "Images", keydown: onStripKeyDown },
        this.#originals.map((image, index) => this.#renderStripButton(image, index)),
        this.#omitted.length && h("span.muted", `${rest} not shown`),
      );
    });
    strip.querySelectorAll("button").forEach((button, index) => {
      const isSelected = ids[index] === selected.image;
      if (isSelected && button.tabIndex < 0) requestAnimationFrame(() => scrollStripTo(button));
      button.setAttribute("aria-pressed", isSelected);
      button.tabIndex = isSelected ? 0 : -1;
    });
    return strip;
  }

  #renderStripButton(image, index) {
    const click = () => {
      this.#selectedId = image.image;
      this.#render();
    };
    const src = this.#images.url(image.image, "small");
    const hasEvidence = this.#layers.some((layer) => layer.original === image);
    const { page, seconds, kind } = image.origin;
    const label = compact([
      !page && kind !== "frame" && `Image ${index + 1}`,
      formatFileName(image),
      hasEvidence && "with evidence",
    ]).join(", ");
    // The pages of several files may share numbers, and are then numbered by position.
    const pages = this.#originals.map(({ origin }) => origin.page).filter(Boolean);
    const number = page && new Set(pages).size === pages.length ? page : index + 1;
    return h(
      hasEvidence ? "button.has-evidence" : "button",
      { type: "button", title: label, "aria-label": label, tabindex: -1, click },
      src ? h("img", { src, alt: "", loading: "lazy" }) : h("span.placeholder"),
      h("span", typeof seconds === "number" ? formatTimestamp(seconds) : String(number)),
    );
  }

  #renderLayerToggles(layers) {
    const renderToggle = (layer) => {
      const change = ({ target }) => {
        if (target.checked) this.#hiddenLayers.delete(layer.key);
        else this.#hiddenLayers.add(layer.key);
        this.#render();
      };
      const checked = this.#hiddenLayers.has(layer.key) ? null : "";
      const name = layer.title || formatToolTitle(layer.step.body.call);
      return h(
        "label.layer-toggle",
        { "data-step": layer.step?.id },
        h("input", { type: "checkbox", checked, change }),
        h("bdi", truncate(name, 40)),
        layer.kind === "guess" && h("span.muted", "unsure"),
        layer.kind === "rejected" && h("span.muted", "left out ·"),
        layer.masks.length && h("span.muted", "outline ·"),
        layer.depth && h("span.muted", "point to read it ·"),
        layer.step && h("span.muted", `step ${layer.step.number}`),
      );
    };
    return h(
      "div.layer-toggles",
      { role: "group", "aria-label": "Layers" },
      layers.map(renderToggle),
    );
  }
}

function isDrawn({ boxes, depth }) {
  return boxes.length > 0 || Boolean(depth);
}

function onStripKeyDown(event) {
  const sibling = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[
    event.key
  ];
  if (!sibling || event.altKey || event.metaKey) return;
  event.preventDefault();
  const next = event.target[sibling];
  if (next?.matches("button")) {
    next.click();
    next.focus({ preventScroll: true });
  }
}

/** Centers an off-screen button in its strip. `scrollIntoView` would scroll the page too. */
function scrollStripTo(button) {
  const strip = button.parentElement;
  const left = button.offsetLeft - strip.scrollLeft;
  if (left >= 0 && left + button.offsetWidth <= strip.clientWidth) return;
  strip.scrollLeft = button.offsetLeft + (button.offsetWidth - strip.clientWidth) / 2;
}
