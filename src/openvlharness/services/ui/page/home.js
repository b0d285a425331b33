// Home view: the composer, the examples, and the list of kept chats.

const EXAMPLES = [
  ["coffee.jpg", "How many cups are there?"],
  ["receipt.jpg", "What is the total on this receipt?"],
  ["chelsea.jpg", "Is there a dog in the picture?"],
  ["astronaut.jpg", "How many people are there?"],
];
const LISTED_CHATS = 10;

async function loadHomeView(_, signal) {
  const chats = new ChatList(signal);
  const [composer] = await Promise.all([getComposer(), chats.refresh()]);
  signal.throwIfAborted(); // otherwise this would take the composer from the next view
  const renderExample = ([name, question]) => {
    const src = serverUrl(`examples/${name}`);
    const click = async () => {
      const blob = await fetch(src).then((reply) => reply.blob(), waitForReconnect);
      const upload = async () => [(await uploadFile(new File([blob], name))).id];
      if (blob) composer.askInNewChat(question, upload);
    };
    const card = h(
      "button",
      { type: "button", click },
      h("img", { src, alt: "" }),
      h("span", question),
    );
    return h("li", card);
  };
  const node = h(
    "div.page.home-page",
    h("h1", "Ask, and see the evidence"),
    h(
      "p.intro",
      "The model finds, reads and measures with tools, and shows each step on your image.",
    ),
    composer.bindToChat(null),
    h("h2", "Try an example"),
    h("ul.examples", EXAMPLES.map(renderExample)),
    chats.node,
  );
  poll(signal, REFRESH_SECONDS, () => chats.refresh());
  return { title: "Ask", node, onMount: () => composer.focus() };
}

/** The latest chats, or those that match a search. */
class ChatList {
  #search = h("input.field", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search chats",
    input: () => this.refresh(),
  });
  #more = renderButton(".ghost", "down", "Show more", { click: () => this.refresh(50) });
  #none = h("p.muted", "No chat matches.");
  #list = h("ul.list.chats");
  #cache = new RenderCache();
  #limit = LISTED_CHATS;
  #latestRequest = 0;
  #signal;
  node = h(
    "section.history",
    h("header", h("h2", "Earlier questions"), this.#search),
    this.#list,
    this.#none,
    this.#more,
  );

  constructor(signal) {
    this.#signal = signal;
  }

  async refresh(extraChats = 0) {
    const [request, search] = [++this.#latestRequest, this.#search.value];
    const limit = (this.#limit += extraChats);
    const { chats, more } = await apiGet("chats", { search, limit }, this.#signal);
    if (request !== this.#latestRequest) return;
    const renderItem = (chat) =>
      this.#cache.get(chat.id, JSON.stringify(chat), () => this.#renderItem(chat));
    setChildren(this.#list, chats.map(renderItem));
    [this.#list.hidden, this.#none.hidden] = [!chats.length, chats.length > 0];
    [this.node.hidden, this.#more.hidden] = [!chats.length && !search, !more];
  }

  #renderItem({ id, title, answer, follow_ups: followUps, running, picture }) {
    const previewUrl = picture && serverUrl(`api/uploads/${picture}`, { size: "small" });
    const summary = running ? "Working…" : truncate(answer ?? "", 90) || "No answer";
    const change = (action, body) =>
      apiPost(`chats/${id}/${action}`, body).then(() => this.refresh(), showErrorDialog);
    const rename = () => {
      const typed = prompt("Title of this chat", title);
      if (typed?.trim()) change("rename", { title: typed });
    };
    const remove = () => {
      if (!confirm(`Delete “${truncate(title, 80)}”, with its files and evidence?`)) return;
      for (const suffix of ["", " files"]) storeLocally(`ovl-draft ${id}${suffix}`, "");
      change("delete", {});
    };
    const count = followUps && ` · ${pluralize(followUps, "follow-up")}`;
    const content = {
      preview: renderPreview(previewUrl),
      title: truncate(title, 160),
      lines: h("p.muted", h("bdi", summary), count),
    };
    return h(
      "li.with-actions",
      renderItemLink({ href: routeUrl("chat", { id }) }, content),
      renderIconButton("pencil", `Rename ${truncate(title, 40)}`, { click: rename }),
      renderIconButton("trash", `Delete ${truncate(title, 40)}`, { click: remove }),
    );
  }
}
