// The first view: a new question, examples, and the earlier questions.

const EXAMPLES = [
  ["coffee.jpg", "How many cups are there?"],
  ["receipt.jpg", "What is the total on this receipt?"],
  ["chelsea.jpg", "Is there a dog in the picture?"],
  ["astronaut.jpg", "How many people are there?"],
];

async function homeView(_, signal) {
  const [writer, { chats }] = await Promise.all([composer(), fromServer("chats", {}, signal)]);
  signal.throwIfAborted(); // or it would take the composer from the next view
  const example = ([name, question]) => {
    const src = serverUrl(`examples/${name}`);
    const click = async () => {
      const picture = await fetch(src).then((reply) => reply.blob(), reconnection);
      if (picture) writer.askAbout(new File([picture], name), question);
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
    "div.page.start",
    h("h1", "Ask, and see the evidence"),
    h(
      "p.intro",
      "The model finds, reads and measures with tools, and shows each step on your picture.",
    ),
    writer.serve(null),
    h("h2", "Try an example"),
    h("ul.examples", EXAMPLES.map(example)),
    chats.length && [h("h2", "Earlier questions"), h("ul.list.chats", chats.map(chatItem))],
  );
  return { title: "Ask", section: "ask", node, shown: () => writer.focus() };
}

function chatItem({ id, question, answer, follow_ups: followUps, running, picture }) {
  const cover = picture && serverUrl(`api/chats/${id}/pictures/${picture}`, { size: "small" });
  const said = running ? "Working…" : shortened(answer, 90) || "No answer";
  return h(
    "li",
    h(
      "a.item",
      { href: address("chat", { id }) },
      smallPicture(cover),
      h(
        "div.words",
        h("p.asked", { dir: "auto" }, shortened(question, 160)),
        h("p.quiet", h("bdi", said), followUps && ` · ${counted(followUps, "follow-up")}`),
      ),
      icon("right"),
    ),
  );
}
