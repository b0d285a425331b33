// Components shared by several views: icons, buttons, the toolbar and the evidence view.

/** SVG paths of line icons, on a 20 × 20 grid. */
const ICONS = {
  image: "M3 4h14v12H3zM3 13.5l4-4 3.5 3.5 2-2 4.5 4M13 7.5h.01",
  plus: "M10 4v12M4 10h12",
  up: "M10 16V4M5 9l5-5 5 5",
  stop: "M6 6h8v8H6z",
  cross: "M5.5 5.5l9 9m0-9l-9 9",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  half: "M10 4a6 6 0 1 0 0 12 6 6 0 0 0 0-12v12",
  alert: "M10 4.5v7M10 15.5h.01",
  dash: "M5.5 10h9",
  down: "M6 8l4 4 4-4",
  left: "M12 5l-5 5 5 5",
  right: "M8 5l5 5-5 5",
  save: "M10 3v10M6 9.5l4 4 4-4M4 17h12",
  terminal: "M4 6l4 4-4 4M10.5 14.5H16",
  code: "M7 6l-4 4 4 4M13 6l4 4-4 4",
  sliders: "M3 6.5h8m4 0h2M3 13.5h2m4 0h8M13 4v5M7 11v5",
  swap: "M4 7h12l-3-3M16 13H4l3 3",
  pencil: "M4 16l.7-3.2L13.5 4 16 6.5l-8.8 8.8z",
  trash: "M4 6h12M8 6V4h4v2M5.5 6l.7 10h7.6l.7-10",
  text: "M5 6h10M5 10h10M5 14h6",
};

function renderIcon(name) {
  const path = svg("path", { d: ICONS[name] });
  return svg("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": "true" }, path);
}

/**
 * Renders a button, or a link if `attributes` has `href`. `classes` is a selector like ".primary".
 */
function renderButton(classes, iconName, label, attributes = {}) {
  const [tag, defaults] = attributes.href ? ["a", {}] : ["button", { type: "button" }];
  const text = label && h("span", label);
  return h(
    `${tag}.button${classes}`,
    { ...defaults, ...attributes },
    iconName && renderIcon(iconName),
    text,
  );
}

function renderIconButton(iconName, label, attributes) {
  return renderButton(".ghost.square", iconName, null, {
    "aria-label": label,
    title: label,
    ...attributes,
  });
}

function renderCopyButton(iconName, label, text) {
  const click = async () => {
    const copied = await navigator.clipboard?.writeText(text()).then(
      () => true,
      () => false,
    );
    if (!copied) return prompt("Copy this:", text());
    announce("Copied");
    node.firstChild.replaceWith(renderIcon("check"));
    await sleep(1.5);
    node.firstChild.replaceWith(renderIcon(iconName));
  };
  const node = renderButton(".ghost.collapsible", iconName, label, { click, title: label });
  return node;
}

function renderSaveButton(href, title = "Save report") {
  return renderButton(".ghost.collapsible", "save", title, { href, download: "", title });
}

function renderCommand(command) {
  const copy = renderCopyButton("terminal", "Copy", () => command);
  return h("div.command", renderTextBlock(command), copy);
}

/** A form's error message. `show("")` hides it. */
class ErrorMessage {
  node = h("p.error-message", { role: "alert", hidden: "" });
  show = (text) => ([this.node.textContent, this.node.hidden] = [text, !text]);
}

/** Calls `send` unless `form` is busy with an earlier call, and shows the server's refusal. */
async function sendForm(form, problem, send) {
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  problem.show("");
  try {
    await send();
  } catch (error) {
    if (!(error instanceof ServerError)) throw error;
    problem.show(error.message);
    if (!error.status) waitForReconnect().then(() => problem.show(""));
  } finally {
    form.ariaBusy = "false";
  }
}

function showErrorDialog(error) {
  alert(error.message);
}

/** Announces `text` to screen readers through the live region. */
function announce(text) {
  document.getElementById("announcer").textContent = text;
}

function renderOption(value, label, selected) {
  return h("option", { value, selected: value === selected ? "" : null }, label);
}

/** Renders a toolbar. `breadcrumbs` are `[text, href]` pairs, ending with the current page. */
function renderToolbar(breadcrumbs, ...actions) {
  const renderCrumb = ([text, href]) => h("li", href ? h("a", { href }, text) : h("bdi", text));
  const crumbs = h(
    "nav.breadcrumbs",
    { "aria-label": "Path" },
    h("ol", breadcrumbs.map(renderCrumb)),
  );
  return h("div.toolbar", crumbs, h("div.actions", actions));
}

function renderHeading(title, subtitle, aside) {
  return h("header.heading", h("div", h("h1", title), subtitle), aside);
}

/** Renders the link of a list's entry: a title over `lines`, between a preview and a badge. */
function renderItemLink(attributes, { preview, title, lines, badge }) {
  const text = h("div.item-text", h("p.item-title", { dir: "auto" }, title), lines);
  return h("a.item", attributes, preview, text, badge);
}

function renderEmptyState(heading, ...content) {
  return h("div.empty", heading, content);
}

function renderKeyHints(...hints) {
  const renderHint = ([keys, description]) =>
    h(
      "span",
      keys.split(" ").map((key) => h("kbd", key)),
      description,
    );
  return h("p.key-hints", hints.map(renderHint));
}

/** Returns the shortcuts `j` and `k`, which focus the next and the previous link in a list. */
function listShortcuts(list, selector = "a") {
  const moveFocus = (step) => () => {
    const items = [...list.querySelectorAll(selector)];
    const current = items.indexOf(document.activeElement.closest(selector));
    items[current < 0 ? 0 : current + step]?.focus();
  };
  return { j: moveFocus(1), k: moveFocus(-1) };
}

/** Renders a preview image, or a placeholder icon if it is missing or fails to load. */
function renderPreview(src) {
  const placeholder = src
    ? h("span.preview", renderIcon("image"))
    : h("span.preview.none", renderIcon("text"));
  const error = ({ target }) => target.replaceWith(placeholder);
  return src ? h("img.preview", { src, alt: "", loading: "lazy", error }) : placeholder;
}

function shortenModelName(modelName) {
  return modelName.split(/[/\\]/).findLast(Boolean) ?? modelName;
}

/** Built-in tools by configuration key, as `[function name, display name, description]`. */
const TOOLS = new Map([
  ["grounding", ["Visual_Grounding_Tool", "Find objects", "Boxes and masks for a phrase"]],
  ["ocr", ["OCR_Tool", "Read text", "Words and their positions"]],
  ["zoom", ["Zoom_In_Tool", "Zoom in", "A closer look at one part"]],
  ["depth", ["Depth_Estimation_Tool", "Depth", "The distance of each pixel"]],
  ["camera_pose", ["Camera_Trajectory_Tool", "Camera path", "How the camera moved"]],
  ["speech", ["Speech_Tool", "Listen", "What is said, and when"]],
  ["coding", ["Python_Coding_Agent_Tool", "Compute", "Python over the other tools' results"]],
  ["text_search", ["Text_Search_Tool", "Text search", "Looks up facts"]],
  ["image_search", ["Image_Search_Tool", "Image search", "Finds images that look alike"]],
  ["web_visit", ["Webpage_Visit_Tool", "Read pages", "Opens search results"]],
]);

/** Returns a tool's display name, given the function name that the model calls. */
function formatToolName(functionName) {
  if (functionName === "none") return "No tool";
  return (
    [...TOOLS.values()].find(([name]) => name === functionName)?.[1] ?? toSentenceCase(functionName)
  );
}

/** View of one trajectory's turns, or of several trajectories side by side. */
class EvidenceView {
  node = h("div.evidence");
  #sides;
  #cache = new RenderCache();

  /** Each side has an `imageUrl` function and, if there are several sides, a `name`. */
  constructor(sides) {
    this.#sides = sides.map(({ name, imageUrl }) => ({
      name,
      turns: new TrajectoryView(imageUrl),
    }));
  }

  /** Renders one state for each side: its `events`, and the options of `renderTurns`. */
  update(states) {
    const columns = states.map((state, sideIndex) =>
      this.#sides[sideIndex].turns.renderTurns(state.events, state),
    );
    if (columns.length === 1) return setChildren(this.node, columns[0]);
    const rows = columns[0].map((first, index) => {
      const turns = columns.map((column) => column[index]);
      return this.#cache.get(index, compact(turns).length, () => {
        const renderSide = ({ name }, column) => {
          return h(
            "div.side",
            h("h2.side-name", name),
            h("p.side-name.repeated", name),
            turns[column],
          );
        };
        const question = first.querySelector(".question").cloneNode(true);
        return h("section.pair", question, h("div.sides", this.#sides.map(renderSide)));
      });
    });
    setChildren(this.node, rows);
  }
}
