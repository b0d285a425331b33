// DOM helpers. Strings only ever become text nodes, so trajectory content cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_UNSCROLLED_LINES = 16;

/**
 * Creates an HTML element, hyperscript style: `h("p.muted", { title }, ...children)`. Attributes
 * are optional. Falsy children are skipped.
 */
function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElement(tag), classes, parts);
}

/** Creates an SVG element. The arguments are those of `h`. */
function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), classes, parts);
}

function populateElement(node, classes, parts) {
  node.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null) continue;
    if (typeof value === "function") node.addEventListener(name, value);
    // The Content Security Policy forbids the style attribute, but allows `setProperty`.
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of compact(parts)) node.append(child);
  return node;
}

/** Flattens nested arrays and drops falsy items. */
function compact(children) {
  return children.flat(Infinity).filter(Boolean);
}

/** Replaces the children of `parent`. Existing ones are not moved, so they keep keyboard focus. */
function setChildren(parent, ...children) {
  const wanted = new Set(compact(children));
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Memoizes a rendered value by key, and rebuilds it when its revision changes. */
class RenderCache {
  #entries = new Map();

  get(key, revision, build) {
    if (this.#entries.get(key)?.revision !== revision) {
      this.#entries.set(key, { revision, value: build() });
    }
    return this.#entries.get(key).value;
  }
}

/** Renders a name with a line-break opportunity after each slash. */
function renderBreakable(name) {
  return name.split(/(?<=\/)/).map((part) => [part, h("wbr")]);
}

/** Renders preformatted text. A long block scrolls, so it must be focusable by keyboard. */
function renderTextBlock(text, className = "", content = text) {
  const scrollable =
    text.split("\n").length > MAX_UNSCROLLED_LINES || text.length > 80 * MAX_UNSCROLLED_LINES;
  const node = h("pre", { tabindex: scrollable ? 0 : null }, content);
  node.classList.add(...compact([className, scrollable && "scrollable"]));
  return node;
}

/** Renders a `<details>` element. The set `openKeys` preserves its open state across renders. */
function renderCollapsible(openKeys, key, title, content) {
  const toggle = () => (node.open ? openKeys.add(key) : openKeys.delete(key));
  const open = openKeys.has(key) ? "" : null;
  const node = h("details", { open, toggle }, h("summary", title), content);
  return node;
}

const PYTHON_KEYWORDS = `and as assert break class continue def elif else except finally for from if import
  in is lambda not or pass raise return try while with yield`;
const PYTHON_TOKEN = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/,
    /\b(?<number>\d[\d_]*(?:\.\d+)?(?:e-?\d+)?|True|False|None)\b/,
    new RegExp(`\\b(?<keyword>${PYTHON_KEYWORDS.split(/\s+/).join("|")})\\b`),
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

/** Renders Python source with syntax highlighting. */
function renderPythonCode(code) {
  const parts = [];
  let end = 0;
  for (const match of code.matchAll(PYTHON_TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(code.slice(end, match.index), h(`span.${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return renderTextBlock(code, "code", [parts, code.slice(end)]);
}
