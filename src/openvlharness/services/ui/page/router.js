// Hash router: renders the view that the URL names (`#/VIEW?NAME=VALUE`). It starts the page, so
// this file is loaded last.

/** Appends a query string to `path`. Empty values are omitted, and an array repeats its name. */
function withQuery(path, fields = {}) {
  const pairs = Object.entries(fields).flatMap(([name, values]) => {
    return compact([values]).map((value) => [name, value]);
  });
  const query = String(new URLSearchParams(pairs)).replaceAll("%2F", "/");
  return query ? `${path}?${query}` : path;
}

function routeUrl(view, fields) {
  return withQuery(`#/${view}`, fields);
}

function parseCurrentRoute() {
  const [, view, query] = location.hash.match(/^(?:#\/?)?([^?]*)\??(.*)$/s);
  return { view: view || "ask", query: new URLSearchParams(query) };
}

/** Updates the URL without navigating, for a change that the view has already rendered. */
function replaceRoute(view, fields) {
  history.replaceState(null, "", routeUrl(view, fields));
}

/**
 * Views by route name. A view is an `async (query, signal)` function that returns
 * `{ title, section, node, keys, onFiles, onMount }`. `signal` aborts on navigation away, `keys` maps
 * keyboard shortcuts to handlers, `onFiles` takes dropped files in place of the composer, and
 * `onMount()` is called once `node` is in the document.
 */
const VIEWS = new Map([
  ["ask", loadHomeView],
  ["chat", loadChatView],
  ["extract", loadExtractView],
  ["table", loadTableView],
  ["count", loadCountView],
  ["runs", loadRunsView],
  ["run", loadRunView],
  ["row", loadRowView],
  ["compare", loadCompareView],
  ["pair", loadPairView],
  ["job", loadJobView],
]);

/** Where the error page of a view leads, if not to the runs. */
const EXITS = new Map([
  ["ask", ["ask", "Ask a new question"]],
  ["chat", ["ask", "Ask a new question"]],
  ["table", ["extract", "See all tables"]],
  ["count", ["count", "Choose a photo"]],
]);

const main = document.getElementById("view");
let navigation = new AbortController();
let shortcuts = {};
let fileHandler;

async function renderCurrentRoute() {
  navigation.abort();
  navigation = new AbortController();
  const [{ signal }, { view, query }] = [navigation, parseCurrentRoute()];
  [shortcuts, main.ariaBusy] = [{}, "true"];
  try {
    if (!VIEWS.has(view)) throw new ServerError("There is no such page", 404);
    const ready = await VIEWS.get(view)(query, signal);
    if (!signal.aborted) mountView(ready);
  } catch (error) {
    createErrorHandler(signal)(error);
  }
}

function mountView({ title, section, node, keys = {}, onFiles, onMount }) {
  document.title = `${title} · OpenVLHarness`;
  for (const link of document.querySelectorAll(".navbar nav a")) {
    link.ariaCurrent = link.hash === routeUrl(section) ? "page" : null;
  }
  document.querySelector("dialog")?.close();
  main.replaceChildren(node);
  [shortcuts, fileHandler, main.ariaBusy] = [keys, onFiles, "false"];
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  onMount?.();
}

/** Returns a handler that displays an error page, unless the user has already left the view. */
function createErrorHandler(signal) {
  return (error) => {
    if (signal.aborted) return;
    const [section, linkLabel] = EXITS.get(parseCurrentRoute().view) ?? ["runs", "See all runs"];
    const state = renderEmptyState(
      h("h1", "This cannot be shown"),
      h("p", `${error.message}.`),
      renderButton("", null, linkLabel, { href: routeUrl(section) }),
    );
    mountView({ title: "Cannot be shown", section, node: h("div.page", state) });
    if (!(error instanceof ServerError)) throw error;
  };
}

addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("textarea, select, input:not([type=checkbox]), dialog");
  const ignore =
    isTyping || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey;
  if (ignore || !Object.hasOwn(shortcuts, event.key)) return;
  event.preventDefault();
  shortcuts[event.key]();
});
listenForFiles(async (files) => {
  if (fileHandler) return fileHandler(files);
  const composer = await getComposer();
  if (!composer.node.isConnected) {
    composer.bindToChat(null);
    location.hash = routeUrl("ask");
  }
  composer.attach(files);
});
addEventListener("hashchange", renderCurrentRoute);
renderCurrentRoute();
