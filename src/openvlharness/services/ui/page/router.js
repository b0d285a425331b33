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
  const hasView = (name) => Object.hasOwn(SECTIONS[name].views, view || "ask");
  const section = Object.keys(SECTIONS).find(hasView);
  const load = SECTIONS[section]?.views[view || "ask"];
  return { section: section ?? "runs", load, query: new URLSearchParams(query) };
}

/** Updates the URL without navigating, for a change that the view has already rendered. */
function replaceRoute(view, fields) {
  history.replaceState(null, "", routeUrl(view, fields));
}

/**
 * The sections of the navigation bar: the views in each by route name, and the label of the link
 * back to it from an error page.
 *
 * A view is an `async (query, signal)` function that returns `{ title, node, keys, onFiles,
 * onMount }`. `signal` aborts on navigation away, `keys` maps keyboard shortcuts to handlers,
 * `onFiles` takes dropped files in place of the composer, and `onMount()` is called once `node` is
 * in the document.
 */
const SECTIONS = {
  ask: { exit: "Ask a new question", views: { ask: loadHomeView, chat: loadChatView } },
  extract: { exit: "See all tables", views: { extract: loadExtractView, table: loadTableView } },
  count: { exit: "Choose a photo", views: { count: loadCountView } },
  runs: {
    exit: "See all runs",
    views: {
      runs: loadRunsView,
      run: loadRunView,
      row: loadRowView,
      compare: loadCompareView,
      pair: loadPairView,
      job: loadJobView,
    },
  },
};

const main = document.getElementById("view");
let navigation = new AbortController();
let shortcuts = {};
let fileHandler;

async function renderCurrentRoute() {
  navigation.abort();
  navigation = new AbortController();
  const [{ signal }, { load, query }] = [navigation, parseCurrentRoute()];
  [shortcuts, main.ariaBusy] = [{}, "true"];
  try {
    if (!load) throw new ServerError("There is no such page", 404);
    const ready = await load(query, signal);
    if (!signal.aborted) mountView(ready);
  } catch (error) {
    createErrorHandler(signal)(error);
  }
}

function mountView({ title, node, keys = {}, onFiles, onMount }) {
  document.title = `${title} · OpenVLHarness`;
  for (const link of document.querySelectorAll(".navbar nav a")) {
    link.ariaCurrent = link.hash === routeUrl(parseCurrentRoute().section) ? "page" : null;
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
    const { section } = parseCurrentRoute();
    const state = renderEmptyState(
      h("h1", "This cannot be shown"),
      h("p", `${error.message}.`),
      renderButton("", null, SECTIONS[section].exit, { href: routeUrl(section) }),
    );
    mountView({ title: "Cannot be shown", node: h("div.page", state) });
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
