// An answer's basis and sources: the citations in its card, and their boxes in the viewer.

const MAX_CITATIONS = 5;

/**
 * Renders how an answer was checked, and where. With `named`, the text starts with the name of the
 * basis, for a card whose heading says something else. `cite` renders one source.
 */
function renderBasis({ basis = "unchecked", explanation, sources = [], fields = {} }, named, cite) {
  const { name, meaning } = BASES[basis];
  const renderField = ([path, field]) => {
    const [source] = field.sources;
    const label = [h("bdi", path), " ", h("span.muted", BASES[field.basis].name), " "];
    return h("li", label, source && cite(source));
  };
  const citations = Object.keys(fields).length
    ? Object.entries(fields).map(renderField)
    : selectCitations(sources, basis).map((source) => h("li", cite(source)));
  return [
    h("p.muted", { dir: "auto" }, named && `${name}. `, explanation || meaning),
    citations.length && h("ul.citations", { "aria-label": "Sources" }, citations),
  ];
}

/** Keeps one source for each place and quote. An unchecked answer's bare file says nothing. */
function selectCitations(sources, basis) {
  const distinct = new Map();
  for (const source of sources) {
    const key = JSON.stringify([source.image, source.time, source.quote]);
    const isSpecific = source.box || source.quote || source.page || source.time !== null;
    if (!distinct.has(key) && (isSpecific || basis !== "unchecked")) distinct.set(key, source);
  }
  return [...distinct.values()].slice(0, MAX_CITATIONS);
}

function renderCitation(source, show, images) {
  const { file, page, time, quote, image } = source;
  const place = compact([
    file.split(/[/\\]/).at(-1),
    page && `page ${page}`,
    time !== null && formatTimestamp(time),
  ]).join(", ");
  const click = () => show(source);
  const clipUrl = time !== null && images.url(`clip ${Math.round(1000 * time)} ${file}`);
  return [
    image ? h("button.link", { type: "button", click }, h("bdi", place)) : h("bdi", place),
    clipUrl && renderPlayButton(clipUrl, place),
    quote && h("q", { dir: "auto" }, truncate(quote, 240)),
  ];
}

/** Renders the button that plays a cited moment, and that the player then replaces. */
function renderPlayButton(src, place) {
  const click = () => {
    const player = h("video", { src, controls: "", autoplay: "", "aria-label": place });
    button.replaceWith(player);
    player.focus();
  };
  const attributes = { type: "button", "aria-label": `Play ${place}`, click };
  const button = h("button.link.play", attributes, "▶ Play");
  return button;
}

/**
 * Returns a layer for each image that an answer cites, best first, so that the viewer opens on it.
 * Only quotes are marked: counted objects have a layer of their own.
 */
function collectSourceLayers(answer, images) {
  const layers = new Map();
  for (const { image: id, box, quote } of answer?.sources ?? []) {
    const image = images.get(id);
    if (!image) continue;
    if (!layers.has(id)) {
      const empty = { boxes: [], labels: [], scores: [], masks: [], steps: [] };
      const layer = { kind: "source", title: "Source", key: `source ${id}`, image, ...empty };
      layers.set(id, { ...layer, ...images.locateInOriginal(image) });
    }
    if (!box || !quote) continue;
    layers.get(id).boxes.push(box);
    layers.get(id).labels.push(quote);
  }
  return [...layers.values()];
}
