// Annotated images: boxes, masks, labels and depth maps drawn over an image. Coordinates are in
// source pixels, whatever size of the image is loaded.

const MAX_NAMED_BOXES = 6; // above this, names would hide the image, so labels are numbers only
const MAX_ESTIMATES = 40; // above this, a chart's estimated values are only in tooltips
const MIN_DUPLICATE_OVERLAP = 0.7; // intersection as a fraction of the larger box's area
const LABEL_SIZE = { charWidth: 1 / 85, height: 1 / 30 }; // in image widths, at the default size
// Label positions in order of preference, as [index of the box edge, 1 if above that edge].
const LABEL_POSITIONS = { above: [1, 1], insideTop: [1, 0], below: [3, 0], insideBottom: [3, 1] };

/** Renders an image with its layers. A layer's `region` is the part of `image` that it covers. */
function renderAnnotatedImage(image, layers, images, { size = "usual" } = {}) {
  const url = images.url(image.image, size);
  const missing = h("span.image-missing", "This image could not be shown");
  const error = ({ target }) => target.replaceWith(missing);
  const placedLabels = [];
  return h(
    "span.annotated-image",
    { "--ratio": image.width / image.height, "--width": `${image.width}px` },
    url ? h("img", { src: url, alt: formatCaption(image), error }) : missing,
    layers.map((layer) => {
      const boxes = mapLayerBoxes(layer);
      return h(
        "span.layer",
        { "data-layer": layer.key, "data-kind": layer.kind, "aria-hidden": true },
        renderSvgOverlay(
          image,
          renderDepthMap(layer, images),
          renderMasks(layer),
          renderBoxes(layer, boxes),
        ),
        boxes.map((box, index) => {
          const text = size !== "small" && formatBoxLabel(layer, index);
          return text && renderBoxLabel(text, box, pickColor(layer, index), image, placedLabels);
        }),
      );
    }),
  );
}

function renderSvgOverlay({ width, height }, ...shapes) {
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, shapes);
}

function mapLayerBoxes(layer) {
  return layer.boxes.map((box) => mapBoxToRegion(box, layer.image, layer.region));
}

function renderRect(selector, [x, y, right, bottom], ...children) {
  const [width, height] = [Math.max(0, right - x), Math.max(0, bottom - y)];
  return svg(selector, { x, y, width, height }, children);
}

/** Returns an object's color, as in the overlay sent to the model. CSS colors text and crops. */
function pickColor({ kind, colorOffset }, index) {
  return ["text", "chart", "estimate", "crop", "source", "rejected"].includes(kind)
    ? null
    : PALETTE[(colorOffset + index) % PALETTE.length];
}

function renderBoxes(layer, boxes) {
  return boxes.map((box, index) => {
    const tooltip = compact([layer.labels[index], formatConfidence(layer, index)]).join(", ");
    return svg(
      "g",
      { "--color": pickColor(layer, index) },
      renderRect("rect.box-halo", box),
      renderRect("rect.box", box, svg("title", tooltip || layer.title)),
    );
  });
}

function formatConfidence({ scores }, index) {
  return index < scores.length ? `${Math.round(scores[index] * 100)}%` : "";
}

function renderDepthMap({ depth, region: [x, y, right, bottom] }, images) {
  const href = depth && images.url(depth.picture, "usual");
  const bounds = { x, y, width: right - x, height: bottom - y, preserveAspectRatio: "none" };
  return href && svg("image.depth", { href, ...bounds });
}

function renderMasks(layer) {
  const [left, top, right, bottom] = layer.region;
  const { width, height } = layer.image;
  const scale = [(right - left) / width, (bottom - top) / height];
  const transform = `translate(${left} ${top}) scale(${scale})`;
  return layer.masks.map((runs, index) => {
    const d = rleToSvgPath(runs, height);
    return svg("path.mask", { d, transform, "--color": pickColor(layer, index) });
  });
}

/**
 * Converts a run-length encoded mask to an SVG path. Runs alternate between off and on in
 * column-major order, and may continue into the next column.
 */
function rleToSvgPath(runs, height) {
  let [path, start] = ["", 0];
  runs.forEach((run, index) => {
    const end = start + run;
    while (index % 2 === 1 && start < end) {
      const y = start % height;
      const length = Math.min(end - start, height - y);
      path += `M${(start - y) / height} ${y}h1v${length}h-1z`;
      start += length;
    }
    start = end;
  });
  return path;
}

function formatBoxLabel(layer, index) {
  const showName = layer.boxes.length <= MAX_NAMED_BOXES;
  if (["text", "chart", "source"].includes(layer.kind)) return "";
  if (layer.kind === "estimate") return layer.boxes.length <= MAX_ESTIMATES && layer.labels[index];
  if (layer.kind === "crop") return showName && `Step ${layer.step.number}`;
  const label = showName && truncate(layer.labels[index] ?? "", 24);
  if (layer.kind === "rejected") return label;
  if (layer.kind === "guess") return `${label || ""}?`;
  return compact([String(index + 1), label]).join(" · "); // "2 cup" would read as a count
}

/** Renders a box's label. An object in two layers (its box, then its mask) keeps one position. */
function renderBoxLabel(text, box, color, image, placedLabels) {
  const area = (rect) => intersectionArea(rect, rect);
  const isSame = (other) =>
    intersectionArea(box, other) > MIN_DUPLICATE_OVERLAP * Math.max(area(box), area(other));
  const duplicate = placedLabels.find((other) => other.text === text && isSame(other.box));
  const { bounds, x, y, flipX, flipY } =
    duplicate ?? findLabelPosition(text, box, image, placedLabels);
  placedLabels.push({ text, box, bounds, x, y, flipX, flipY });
  const position = { "--x": x / image.width, "--y": y / image.height };
  return h(
    "span.box-label",
    { ...position, "--flip-x": flipX, "--flip-y": flipY, "--color": color },
    text,
  );
}

/**
 * Finds the corner of `box` where a label least overlaps other labels and the image's edges.
 * Positions outside the box are preferred.
 */
function findLabelPosition(text, box, { width, height }, placedLabels) {
  const size = [(text.length + 1.5) * LABEL_SIZE.charWidth * width, LABEL_SIZE.height * width];
  let best;
  for (const [edge, flipY] of Object.values(LABEL_POSITIONS)) {
    for (const flipX of [0, 1]) {
      const [x, y] = [box[flipX ? 2 : 0], box[edge]];
      const [left, top] = [x - flipX * size[0], y - flipY * size[1]];
      const bounds = [left, top, left + size[0], top + size[1]];
      const outside = size[0] * size[1] - intersectionArea(bounds, [0, 0, width, height]);
      const overlap = (other) => intersectionArea(bounds, other.bounds);
      const penalty = placedLabels.reduce((sum, other) => sum + overlap(other), 2 * outside);
      if (!best || penalty < best.penalty - 1e-3) best = { penalty, bounds, x, y, flipX, flipY };
    }
  }
  return best;
}

function intersectionArea(a, b) {
  const side = (axis) => Math.min(a[axis + 2], b[axis + 2]) - Math.max(a[axis], b[axis]);
  return Math.max(0, side(0)) * Math.max(0, side(1));
}

function formatCaption(image) {
  return (image.origin.kind === "crop" ? "Part of " : "") + formatFileName(image);
}

/** Renders a thumbnail that opens a lightbox when clicked. */
function renderThumbnail(image, layers, images, size = "small") {
  const click = () => openLightbox(button, image, layers, images);
  const preview = renderAnnotatedImage(image, layers, images, { size });
  const label = `Enlarge: ${formatCaption(image)}`;
  const button = h("button.thumbnail", { type: "button", "aria-label": label, click }, preview);
  return button;
}

function openLightbox(opener, image, layers, images) {
  const dialog = h(
    "dialog.lightbox",
    {
      "aria-label": formatCaption(image),
      click: () => dialog.close(),
      close: () => dialog.remove(),
    },
    h("header", h("span", formatCaption(image)), h("button", { type: "button" }, "Close")),
    renderAnnotatedImage(image, layers, images),
  );
  opener.closest("body").append(dialog);
  dialog.showModal();
}

const DEPTH_LEVELS = 65535;

/** Tooltip with the depth under the pointer, read from a depth layer's grid of samples. */
class DepthTooltip {
  node = h("span.depth-tooltip");
  #viewport;
  #layers = [];
  #pointer = null;
  #samples = new RenderCache();

  constructor(viewport) {
    this.#viewport = viewport;
    const setPointer = (pointer) => {
      this.#pointer = pointer;
      this.refresh();
    };
    viewport.addEventListener("pointermove", setPointer);
    viewport.addEventListener("pointerdown", setPointer);
    // The tooltip stays after a touch ends, because the finger was covering it.
    viewport.addEventListener(
      "pointerleave",
      ({ pointerType }) => pointerType === "touch" || setPointer(null),
    );
  }

  /** Sets the layers of the image that is in the viewport. */
  update(layers) {
    // The last layer is drawn on top.
    this.#layers = layers.filter((layer) => layer.depth).reverse();
    this.refresh();
  }

  /** Updates the tooltip. Call this whenever the image has moved. */
  refresh() {
    if (!this.#layers.length || !this.#pointer) return this.node.replaceChildren();
    const { x, y } = this.#pointer;
    const imageRect = this.#viewport.querySelector(".annotated-image").getBoundingClientRect();
    const position = [(x - imageRect.x) / imageRect.width, (y - imageRect.y) / imageRect.height];
    const text = this.#layers.map((layer) => this.#formatDepthAt(layer, position)).find(Boolean);
    this.node.textContent = text ?? "";
    const viewport = this.#viewport.getBoundingClientRect();
    this.node.style.setProperty("--x", (x - viewport.x) / viewport.width);
    this.node.style.setProperty("--y", (y - viewport.y) / viewport.height);
    this.node.classList.toggle("below", y - viewport.y < 48);
  }

  #formatDepthAt({ key, depth, original, region: [left, top, right, bottom] }, [x, y]) {
    const column = Math.floor(((x * original.width - left) / (right - left)) * depth.columns);
    const row = Math.floor(((y * original.height - top) / (bottom - top)) * depth.rows);
    if (column < 0 || row < 0 || column >= depth.columns || row >= depth.rows) return null;
    const samples = this.#samples.get(key, true, () => {
      return new DataView(Uint8Array.from(atob(depth.samples), (c) => c.charCodeAt(0)).buffer);
    });
    const level = samples.getUint16(2 * (row * depth.columns + column), true);
    if (!level) return "Depth unknown";
    const value = (level / DEPTH_LEVELS) * depth.farthest;
    if (depth.units === "relative") return `${Number(value.toPrecision(3))}, with no unit`;
    return `${value.toFixed(value < 10 ? 2 : 1)} m`;
  }
}
