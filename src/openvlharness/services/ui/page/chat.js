// A question and its follow-ups, as their steps arrive.

const SIDE_NAMES = ["With tools", "Without tools"];
const ADVICE = {
  unavailable:
    "Check that it is running and can be reached, or choose another model. Then ask again.",
  rejected: "Change the question or the solver's settings, and ask again.",
};

async function chatView(query, signal) {
  const id = query.get("id") ?? "";
  const path = `chats/${encodeURIComponent(id)}`;
  let [writer, chat] = await Promise.all([composer(), fromServer(path, {}, signal)]);
  signal.throwIfAborted(); // or it would take the composer from the next view
  const events = chat.sides.map(() => []);
  const imageUrl = (image, size) => serverUrl(`api/${path}/pictures/${image}`, { size });
  const evidence = new EvidenceView(
    events.map((_, side) => ({ name: SIDE_NAMES[side], imageUrl })),
  );
  const isRunning = () => chat.sides.some((side) => side.running);

  function show() {
    chat.sides.forEach((side, number) => (events[number] = events[number].concat(side.events)));
    const states = chat.sides.map(({ running }, number) => {
      const advice = !running && ADVICE[latestAnswer(events[number])?.status];
      return { events: events[number], live: running, mark: advice && { node: h("p", advice) } };
    });
    const turns = evidence.node.children.length;
    evidence.update(states);
    writer.running = isRunning();
    if (turns && evidence.node.children.length > turns) evidence.node.lastChild.scrollIntoView();
  }

  /** A question that got no answer is offered again. */
  function ended() {
    const answer = latestAnswer(events[0]);
    announce(answer ? `${statusOf(answer).name}: ${answer.text || answer.error}` : "Stopped");
    if (!answer?.text && writer.isBlank) writer.write(chat.questions.at(-1));
  }

  async function follow() {
    try {
      do {
        const seen = Object.fromEntries(events.map((own, side) => [`seen${side}`, own.length]));
        chat = await fromServer(path, { revision: chat.revision, ...seen }, signal);
        show();
      } while (isRunning());
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ServerError)) throw error;
      chat.sides = events.map(() => ({ events: [], running: false }));
      show();
      writer.complain(`${error.message}.`);
    }
    ended();
  }

  const node = h(
    "div.page.chat",
    toolbar(
      [["Ask", address("ask")], [chat.files.join(", ") || "Text only"]],
      copyButton("terminal", "Copy command", () => chat.command),
      copyButton("code", "Copy Python", () => chat.python),
      saveButton(serverUrl(`api/${path}/report`)),
      button(".shrinks", "plus", "New question", { href: address("ask"), title: "New question" }),
    ),
    evidence.node,
    h("div.dock", writer.serve({ id, choice: chat.choice, asked: follow })),
  );
  show();
  if (isRunning()) follow();
  else ended();
  const shown = () => matchMedia("(hover: hover)").matches && writer.focus(); // no keyboard pops up
  return { title: shortened(chat.questions[0], 60), section: "ask", node, shown };
}

/** Of the last question, and not of a team's member. */
function latestAnswer(events) {
  const ends = ({ member, body }) => !member.length && ["asked", "answered"].includes(body.type);
  const body = events.findLast(ends)?.body;
  return body?.type === "answered" ? body : undefined;
}
