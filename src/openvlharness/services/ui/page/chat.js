// The Ask section: the home view, and the chat view that streams a question's steps.

const EXAMPLES = [
  ["coffee.jpg", "How many cups are there?"],
  ["receipt.jpg", "What is the total on this receipt?"],
  ["chelsea.jpg", "Is there a dog in the picture?"],
  ["astronaut.jpg", "How many people are there?"],
];

async function loadHomeView(_, signal) {
  const [composer, { chats }] = await Promise.all([getComposer(), apiGet("chats", {}, signal)]);
  signal.throwIfAborted(); // otherwise this would take the composer from the next view
  const renderExample = ([name, question]) => {
    const src = serverUrl(`examples/${name}`);
    const click = async () => {
      const blob = await fetch(src).then((reply) => reply.blob(), waitForReconnect);
      if (blob) composer.askAboutFile(new File([blob], name), question);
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
    chats.length && [h("h2", "Earlier questions"), h("ul.list.chats", chats.map(renderChatItem))],
  );
  return { title: "Ask", section: "ask", node, onMount: () => composer.focus() };
}

function renderChatItem({
  id,
  question,
  answer,
  follow_ups: followUps,
  running,
  picture: imageId,
}) {
  const previewUrl = imageId && serverUrl(`api/chats/${id}/pictures/${imageId}`, { size: "small" });
  const summary = running ? "Working…" : truncate(answer, 90) || "No answer";
  return h(
    "li",
    h(
      "a.item",
      { href: routeUrl("chat", { id }) },
      renderPreview(previewUrl),
      h(
        "div.item-text",
        h("p.item-title", { dir: "auto" }, truncate(question, 160)),
        h("p.muted", h("bdi", summary), followUps && ` · ${pluralize(followUps, "follow-up")}`),
      ),
      renderIcon("right"),
    ),
  );
}

const SIDE_NAMES = ["With tools", "Without tools"];
const ADVICE_BY_STATUS = {
  unavailable:
    "Check that it is running and can be reached, or choose another model. Then ask again.",
  rejected: "Change the question or the solver's settings, and ask again.",
};

async function loadChatView(query, signal) {
  const id = query.get("id") ?? "";
  const path = `chats/${encodeURIComponent(id)}`;
  let [composer, chat] = await Promise.all([getComposer(), apiGet(path, {}, signal)]);
  signal.throwIfAborted(); // otherwise this would take the composer from the next view
  const events = chat.sides.map(() => []);
  const imageUrl = (image, size) => serverUrl(`api/${path}/pictures/${image}`, { size });
  const evidence = new EvidenceView(
    events.map((_, side) => ({ name: SIDE_NAMES[side], imageUrl })),
  );
  const isRunning = () => chat.sides.some((side) => side.running);

  function render() {
    chat.sides.forEach((side, number) => (events[number] = events[number].concat(side.events)));
    const states = chat.sides.map(({ running }, number) => {
      const advice = !running && ADVICE_BY_STATUS[findLatestAnswer(events[number])?.status];
      return {
        events: events[number],
        live: running,
        annotation: advice && { node: h("p", advice) },
      };
    });
    const turnCount = evidence.node.children.length;
    evidence.update(states);
    composer.running = isRunning();
    if (turnCount && evidence.node.children.length > turnCount)
      evidence.node.lastChild.scrollIntoView();
  }

  /** Announces the result, and restores an unanswered question to the composer. */
  function onFinished() {
    const answer = findLatestAnswer(events[0]);
    announce(answer ? `${describeStatus(answer).name}: ${answer.text || answer.error}` : "Stopped");
    if (!answer?.text && composer.isEmpty) composer.setText(chat.questions.at(-1));
  }

  async function pollUntilFinished() {
    try {
      do {
        const seen = Object.fromEntries(
          events.map((sideEvents, side) => [`seen${side}`, sideEvents.length]),
        );
        chat = await apiGet(path, { revision: chat.revision, ...seen }, signal);
        render();
      } while (isRunning());
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ServerError)) throw error;
      chat.sides = events.map(() => ({ events: [], running: false }));
      render();
      composer.showError(`${error.message}.`);
    }
    onFinished();
  }

  const node = h(
    "div.page.chat",
    renderToolbar(
      [["Ask", routeUrl("ask")], [chat.files.join(", ") || "Text only"]],
      renderCopyButton("terminal", "Copy command", () => chat.command),
      renderCopyButton("code", "Copy Python", () => chat.python),
      renderSaveButton(serverUrl(`api/${path}/report`)),
      renderButton(".collapsible", "plus", "New question", {
        href: routeUrl("ask"),
        title: "New question",
      }),
    ),
    evidence.node,
    h("div.dock", composer.bindToChat({ id, choice: chat.choice, onAsked: pollUntilFinished })),
  );
  render();
  if (isRunning()) pollUntilFinished();
  else onFinished();
  // Avoids an on-screen keyboard.
  const onMount = () => matchMedia("(hover: hover)").matches && composer.focus();
  return { title: truncate(chat.questions[0], 60), section: "ask", node, onMount };
}

/** Returns the answer to the last question, if there is one. Team members' answers are ignored. */
function findLatestAnswer(events) {
  const isTurnBoundary = ({ member, body }) =>
    !member.length && ["asked", "answered"].includes(body.type);
  const body = events.findLast(isTurnBoundary)?.body;
  return body?.type === "answered" ? body : undefined;
}
