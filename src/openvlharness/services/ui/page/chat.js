// Chat view: streams a question's steps, and takes follow-ups.

const MIN_POLL_SECONDS = 0.1; // a model may write a hundred tokens a second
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
  const partialAnswers = chat.sides.map(() => h("p.prose.partial-answer", { dir: "auto" }));
  const imageUrl = (image, size) => serverUrl(`api/${path}/pictures/${encodeURIComponent(image)}`, { size });
  const evidence = new EvidenceView(
    events.map((_, side) => ({ name: SIDE_NAMES[side], imageUrl })),
  );
  const isRunning = () => chat.sides.some((side) => side.running);

  function render() {
    const states = chat.sides.map(({ running, ...side }, number) => {
      events[number] = events[number].concat(side.events);
      partialAnswers[number].textContent = side.partial_answer;
      const answer = findLatestAnswer(events[number]); // it may arrive while the side still runs
      const advice = ADVICE_BY_STATUS[answer?.status];
      const node = running && !answer ? partialAnswers[number] : advice && h("p", advice);
      return { events: events[number], live: running, annotation: node && { node } };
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
    const turn = chat.turns.at(-1);
    sessionStorage.setItem(`ovl-seen ${id}`, chat.turns.length); // what is removed stays so
    if (turn?.reply === null) composer.restoreQuestion(turn);
  }

  async function load() {
    const seen = Object.fromEntries(events.map((each, side) => [`seen${side}`, each.length]));
    chat = await apiGet(path, { revision: chat.revision, ...seen }, signal);
    signal.throwIfAborted();
    render();
  }

  /** Follows a question to its end. Each call waits for the last, so no event is fetched twice. */
  let following = Promise.resolve();
  const follow = (options) => (following = following.then(() => pollUntilFinished(options)));

  /** With `isOwn`, the question was asked in this tab, and returns to the composer if it fails. */
  async function pollUntilFinished({ isOwn }) {
    try {
      for (await load(); isRunning(); await load()) await sleep(MIN_POLL_SECONDS);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ServerError)) throw error;
      chat.sides = events.map(() => ({ events: [], running: false }));
      render();
      composer.showError(`${error.message}.`);
    }
    if (isOwn) onFinished();
  }

  const lastFiles = () => chat.turns.findLast((turn) => turn.files.length)?.files ?? [];
  const compare = () => {
    const getIds = () => lastFiles().map((file) => file.id);
    composer.askInNewChat(chat.turns.at(-1).text, getIds, true);
  };
  const reportUrl = (side) => serverUrl(`api/${path}/report`, { side });
  const onAsked = () => follow({ isOwn: true });
  const node = h(
    "div.page.chat",
    renderToolbar(
      [["Ask", routeUrl("ask")], [chat.title]],
      events.length === 1 &&
        renderButton(".ghost.collapsible", "swap", "Compare", {
          click: compare,
          title: "Ask the last question again, with and without tools",
        }),
      renderCopyButton("terminal", "Copy command", () => chat.command),
      renderCopyButton("code", "Copy Python", () => chat.python),
      renderSaveButton(reportUrl(0)),
      events.length > 1 && renderSaveButton(reportUrl(1), "Save without tools"),
      renderButton(".collapsible", "plus", "New question", {
        href: routeUrl("ask"),
        title: "New question",
      }),
    ),
    evidence.node,
    h("div.dock", composer.bindToChat({ id, choice: chat.choice, onAsked })),
  );
  render();
  if (isRunning()) onAsked();
  else if (sessionStorage.getItem(`ovl-seen ${id}`) !== String(chat.turns.length)) onFinished();
  poll(signal, REFRESH_SECONDS, () => follow({ isOwn: false })); // another tab may ask
  const onMount = () => {
    if (matchMedia("(hover: hover)").matches) composer.focus(); // else a keyboard would open
    if (evidence.node.children.length > 1) evidence.node.lastChild.scrollIntoView();
  };
  return { title: truncate(chat.title, 60), node, onMount };
}

/** Returns the answer to the last question, if there is one. Team members' answers are ignored. */
function findLatestAnswer(events) {
  const isTurnBoundary = ({ member, body }) =>
    !member.length && ["asked", "answered"].includes(body.type);
  const body = events.findLast(isTurnBoundary)?.body;
  return body?.type === "answered" ? body : undefined;
}
