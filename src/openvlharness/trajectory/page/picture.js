// A picture with layers of evidence on it. Geometry is in source pixels, whatever size is loaded.

const NAMED_BOXES = 6; // with more, labels would hide the picture, so only numbers are shown
const SAME_OBJECT = 0.7; // the share of the larger of two boxes that both must cover
const PLATE = { letter: 1 / 85, height: 1 / 30 }; // in picture widths, at the usual size on screen
// In order of preference: the edge of the box, and whether the plate lies above that edge.
const PLATE_ROWS = { above: [1, 1], insideTop: [1, 0], below: [3, 0], insideBottom: [3, 1] };

/** Each layer's `region` says which part of `image` the layer's own image covers. */
function picture(image, layers, images, { size = "usual" } = {}) {
  const url = images.url(image.image, size);
  const missing = h("span.missing", "This picture could not be shown");
  const error = ({ target }) => target.replaceWith(missing);
  const plates = [];
  return h(
    "span.picture",
    { "--ratio": image.width / image.height, "--width": `${image.width}px` },
    url ? h("img", { src: url, alt: caption(image), error }) : missing,
    layers.map((layer) => {
      const boxes = boxesOf(layer);
      return h(
        "span.layer",
        { "data-layer": layer.key, "data-kind": layer.kind, "aria-hidden": true },
        sheet(image, depthMap(layer, images), masks(layer), outlines(layer, boxes)),
        boxes.map((box, index) => {
          const text = size !== "small" && plateText(layer, index);
          return text && plate(text, box, colour(layer, index), image, plates);
        }),
      );
    }),
  );
}

function sheet({ width, height }, ...shapes) {
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, shapes);
}

function boxesOf(layer) {
  return layer.boxes.map((box) => mapped(box, layer.image, layer.region));
}

function rectangle(selector, [x, y, right, bottom], ...children) {
  const [width, height] = [Math.max(0, right - x), Math.max(0, bottom - y)];
  return svg(selector, { x, y, width, height }, children);
}

/** Objects have the palette of the overlay that the model was shown. The rest are set by style. */
function colour({ kind, shade }, index) {
  return kind === "text" || kind === "crop" ? null : PALETTE[(shade + index) % PALETTE.length];
}

function outlines(layer, boxes) {
  return boxes.map((box, index) => {
    const tip = present([layer.labels[index], confidence(layer, index)]).join(", ");
    return svg(
      "g",
      { "--colour": colour(layer, index) },
      rectangle("rect.halo", box),
      rectangle("rect.box", box, svg("title", tip || layer.title)),
    );
  });
}

function confidence({ scores }, index) {
  return index < scores.length ? `${Math.round(scores[index] * 100)}%` : "";
}

function depthMap({ depth, region: [x, y, right, bottom] }, images) {
  const href = depth && images.url(depth.picture, "usual");
  const place = { x, y, width: right - x, height: bottom - y, preserveAspectRatio: "none" };
  return href && svg("image.depth", { href, ...place });
}

function masks(layer) {
  const [left, top, right, bottom] = layer.region;
  const { width, height } = layer.image;
  const scale = [(right - left) / width, (bottom - top) / height];
  const transform = `translate(${left} ${top}) scale(${scale})`;
  return layer.masks.map((runs, index) => {
    const d = maskPath(runs, height);
    return svg("path.mask", { d, transform, "--colour": colour(layer, index) });
  });
}

/** Runs alternate off and on, down each column in turn; one may go on into the next column. */
function maskPath(runs, height) {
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

function plateText(layer, index) {
  const named = layer.boxes.length <= NAMED_BOXES;
  if (layer.kind === "text") return "";
  if (layer.kind === "crop") return named && `Step ${layer.step.number}`;
  const label = named && shortened(layer.labels[index] ?? "", 24);
  if (layer.kind === "guess") return `${label || ""}?`;
  return present([String(index + 1), label]).join(" · "); // "2 cup" would read as a count
}

/** An object that two layers show, as its box and then its mask, has its labels in one place. */
function plate(text, box, colour, image, taken) {
  const area = (one) => sharedArea(one, one);
  const isSame = (other) => sharedArea(box, other) > SAME_OBJECT * Math.max(area(box), area(other));
  const twin = taken.find((other) => other.text === text && isSame(other.box));
  const { place, x, y, back, up } = twin ?? freeCorner(text, box, image, taken);
  taken.push({ text, box, place, x, y, back, up });
  const position = { "--x": x / image.width, "--y": y / image.height };
  return h("span.plate", { ...position, "--back": back, "--up": up, "--colour": colour }, text);
}

/** Outside the box if there is room, and clear of the labels that are there already. */
function freeCorner(text, box, { width, height }, taken) {
  const size = [(text.length + 1.5) * PLATE.letter * width, PLATE.height * width];
  let best;
  for (const [edge, up] of Object.values(PLATE_ROWS)) {
    for (const back of [0, 1]) {
      const [x, y] = [box[back ? 2 : 0], box[edge]];
      const [left, top] = [x - back * size[0], y - up * size[1]];
      const place = [left, top, left + size[0], top + size[1]];
      const outside = size[0] * size[1] - sharedArea(place, [0, 0, width, height]);
      const covers = (other) => sharedArea(place, other.place);
      const hidden = taken.reduce((sum, other) => sum + covers(other), 2 * outside);
      if (!best || hidden < best.hidden - 1e-3) best = { hidden, place, x, y, back, up };
    }
  }
  return best;
}

function sharedArea(a, b) {
  const side = (axis) => Math.min(a[axis + 2], b[axis + 2]) - Math.max(a[axis], b[axis]);
  return Math.max(0, side(0)) * Math.max(0, side(1));
}

function caption(image) {
  return (image.origin.kind === "crop" ? "Part of " : "") + fileName(image);
}

/** A small picture that opens large. */
function thumbnail(image, layers, images, size = "small") {
  const click = () => enlarge(button, image, layers, images);
  const small = picture(image, layers, images, { size });
  const label = `Enlarge: ${caption(image)}`;
  const button = h("button.thumbnail", { type: "button", "aria-label": label, click }, small);
  return button;
}

function enlarge(opener, image, layers, images) {
  const dialog = h(
    "dialog.enlarged",
    { "aria-label": caption(image), click: () => dialog.close(), close: () => dialog.remove() },
    h("header", h("span", caption(image)), h("button", { type: "button" }, "Close")),
    picture(image, layers, images),
  );
  opener.closest("body").append(dialog);
  dialog.showModal();
}
