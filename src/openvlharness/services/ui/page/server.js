// Calls to the server, and what the page does while it is gone.

const RECONNECT_SECONDS = 1.5;

/** The address of one of the server's routes, with the token from the page's own address. */
function serverUrl(path, fields) {
  return withQuery(path, { ...fields, token: new URLSearchParams(location.search).get("token") });
}

class ServerError extends Error {
  /** With no `status`, there was no reply at all. */
  constructor(message, status) {
    super(message.replace(/^[a-z]+ /, (word) => sentence(word.trim()) + " "));
    this.status = status;
  }
}

/** Reading is safe to repeat, so it waits out a lost connection. */
async function fromServer(path, fields, signal) {
  for (;;) {
    try {
      return await callServer(serverUrl(`api/${path}`, fields), { signal });
    } catch (error) {
      if (!(error instanceof ServerError) || error.status) throw error;
      await reconnection();
    }
  }
}

/** `body` is a file, or else sent as JSON. */
function toServer(path, body, fields) {
  const sent = body instanceof Blob ? body : JSON.stringify(body);
  return callServer(serverUrl(`api/${path}`, fields), { method: "POST", body: sent });
}

async function callServer(url, options) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    options.signal?.throwIfAborted();
    reconnection();
    throw new ServerError("The server did not answer. Try again once it is back.");
  }
  const isJson = response.headers.get("Content-Type")?.includes("json");
  if (response.ok && isJson) return parseExactly(text);
  throw new ServerError(isJson ? JSON.parse(text).detail : response.statusText, response.status);
}

let reconnecting = null;

/** Shows that the connection is lost, until it is back. */
function reconnection() {
  const banner = document.getElementById("connection");
  const isBack = () =>
    fetch("icon.svg").then(
      ({ ok }) => ok,
      () => false,
    );
  return (reconnecting ??= (async () => {
    const advice = ["If ", h("code", "ovl ui"), " has stopped, start it again. "];
    const comfort = "This page reconnects by itself, and keeps what you typed.";
    setChildren(banner, h("p", h("strong", "The connection is lost. "), advice, comfort));
    do await pause(RECONNECT_SECONDS);
    while (!(await isBack()));
    setChildren(banner);
    reconnecting = null;
    dispatchEvent(new Event("reconnect"));
  })());
}

function pause(seconds) {
  return new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
}

/** Calls `refresh` every so often until `signal` aborts, but not while the tab is hidden. */
async function keepFresh(signal, seconds, refresh) {
  for (await pause(seconds); !signal.aborted; await pause(seconds)) {
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      if (!signal.aborted && !(error instanceof ServerError)) throw error;
    }
  }
}
