// Client of the server's API, with reconnection and polling.

const RECONNECT_SECONDS = 1.5;

/** Returns the URL of a server route, with the access token from the page's URL. */
function serverUrl(path, fields) {
  return withQuery(path, { ...fields, token: new URLSearchParams(location.search).get("token") });
}

class ServerError extends Error {
  /** `status` is the HTTP status, or undefined if the server did not respond. */
  constructor(message, status) {
    super(message.replace(/^[a-z]+ /, (word) => toSentenceCase(word.trim()) + " "));
    this.status = status;
  }
}

/** Sends a GET request. It is idempotent, so it is retried after a lost connection. */
async function apiGet(path, fields, signal) {
  for (;;) {
    try {
      return await fetchJson(serverUrl(`api/${path}`, fields), { signal });
    } catch (error) {
      if (!(error instanceof ServerError) || error.status) throw error;
      await waitForReconnect();
    }
  }
}

/** Sends a POST request. A `Blob` body is sent as it is, and anything else as JSON. */
function apiPost(path, body, fields) {
  const payload = body instanceof Blob ? body : JSON.stringify(body);
  return fetchJson(serverUrl(`api/${path}`, fields), { method: "POST", body: payload });
}

async function fetchJson(url, options) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    options.signal?.throwIfAborted();
    waitForReconnect();
    throw new ServerError("The server did not answer. Try again once it is back.");
  }
  const isJson = response.headers.get("Content-Type")?.includes("json");
  if (response.ok && isJson) return parseLosslessJson(text);
  throw new ServerError(isJson ? JSON.parse(text).detail : response.statusText, response.status);
}

let reconnecting = null;

/** Displays the connection-lost banner, and resolves once the server responds again. */
function waitForReconnect() {
  const banner = document.getElementById("connection");
  const isReachable = () =>
    fetch("icon.svg").then(
      ({ ok }) => ok,
      () => false,
    );
  return (reconnecting ??= (async () => {
    const advice = ["If ", h("code", "ovl ui"), " has stopped, start it again. "];
    const reassurance = "This page reconnects by itself, and keeps what you typed.";
    setChildren(banner, h("p", h("strong", "The connection is lost. "), advice, reassurance));
    do await sleep(RECONNECT_SECONDS);
    while (!(await isReachable()));
    setChildren(banner);
    reconnecting = null;
    dispatchEvent(new Event("reconnect"));
  })());
}

function sleep(seconds) {
  return new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
}

/** Calls `refresh` at an interval until `signal` aborts, except while the tab is hidden. */
async function poll(signal, seconds, refresh) {
  for (await sleep(seconds); !signal.aborted; await sleep(seconds)) {
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      if (!signal.aborted && !(error instanceof ServerError)) throw error;
    }
  }
}
