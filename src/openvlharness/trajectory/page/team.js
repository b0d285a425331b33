// A team's lanes: who said what to whom, and the vote.

const TOPOLOGIES = new Map([
  ["single", "One agent answered."],
  ["independent", "The members answered separately, and then voted."],
  ["sequential", "Each stage read all the earlier ones, and the last answered."],
  ["centralized", "A manager gave out the work, and answered."],
  ["decentralized", "The members answered, read each other, answered again, and voted."],
]);
const LANE_COLOURS = 8;

/** A member's name, with the number and colour of its lane. */
function memberChip(name, team) {
  const lane = team?.members.findIndex((seat) => seat.name === name) ?? -1;
  if (lane < 0) return h("span.member", name);
  return h("span.member.seated", laneStyle(lane), h("b", `${lane + 1}`), name);
}

function laneStyle(lane) {
  return { "--lane": `var(--lane-${lane % LANE_COLOURS})` };
}

function teamSection({ team, events }, page) {
  if (!team || team.topology === "single") return null;
  const models = new Set(team.members.map((seat) => seat.model));
  const seat = ({ name, model }) => {
    return h("li", memberChip(name, team), models.size > 1 && h("span.quiet", breakable(model)));
  };
  const rows = messagesOf(events).map((message) => messageRow(message, team, page));
  const heads = team.members.map((_, lane) => h("span", laneStyle(lane), `${lane + 1}`));
  return h(
    "section.team",
    { "--lanes": team.members.length },
    h("h2", "Team"),
    h("p", TOPOLOGIES.get(team.topology)),
    h("ul.seats", team.members.map(seat)),
    team.off.length && h("p.quiet", `Switched off: ${team.off.join(", ")}`),
    rows.length && h("div.lanes.heads", { "aria-hidden": "true" }, heads),
    rows.length && h("ol.messages", rows),
    bodies(events, "voted").map((vote) => voteTable(vote, team)),
  );
}

/** Reports and instructions. Members that spoke at the same time are put in their lanes' order. */
function messagesOf(events) {
  const handed = new Map(bodies(events, "handed_off").map((body) => [body.report, body]));
  const messages = events.flatMap(({ id, member, body }) => {
    const from = member.at(-1);
    if (body.type === "handed_off" && body.kind === "instructions") return { id, from, ...body };
    if (body.type !== "reported") return [];
    return { id, from, ...body, to: handed.get(id)?.to ?? [], passed: handed.get(id)?.text };
  });
  const { topology, members } = bodies(events, "team_formed")[0];
  if (!["independent", "decentralized"].includes(topology)) return messages;
  const lane = ({ from }) => members.findIndex((seat) => seat.name === from);
  return messages.sort((a, b) => a.turn - b.turn || lane(a) - lane(b));
}

function messageRow(message, team, page) {
  const { id, from, to, text, passed, problems, error } = message;
  const names = team.members.map((seat) => seat.name);
  const joined = [from, ...to].map((name) => names.indexOf(name));
  const [first, last] = [Math.min(...joined), Math.max(...joined)];
  const cell = (name, lane) => {
    const part = name === from ? "sender" : to.includes(name) ? "reader" : null;
    const within = lane >= first && lane <= last;
    const joins = within ? present([lane > first && "left", lane < last && "right"]) : [];
    return h("span", { "data-part": part, "data-joins": joins.join(" "), ...laneStyle(lane) });
  };
  const toAll = to.length > 2 && to.length === names.length - 1;
  const readers = toAll ? "all the others" : to.join(", ");
  const kind = message.kind === "instructions" ? "instructions" : null;
  const round = team.topology === "decentralized" && `round ${message.turn + 1}`;
  const said = text.replace(/<answer>([^]*?)<\/answer>/gi, "$1").trim();
  const folded = (title, content) => fold(page.opened, `${id} ${title}`, title, block(content));
  const more = problems.length > 1 ? `, and ${problems.length - 1} more` : "";
  const fault = problems.length && problems[0] + more;
  const sender = { "--sender": laneStyle(joined[0])["--lane"] };
  return h(
    "li.message",
    h("div.lanes", { "aria-hidden": "true", ...sender }, names.map(cell)),
    h(
      "div.stack",
      h(
        "header",
        h("strong", from),
        readers && h("span", ` → ${readers}`),
        (kind || round) && h("span.quiet", kind || round),
      ),
      error && h("p.problem", error),
      said && h("p.prose", { dir: "auto" }, ends(said)),
      fault && text && note({ text: `Not a well-formed report: ${fault}` }),
      h(
        "div.folds",
        said.length > SHORT_TEXT && folded("Whole message", text),
        passed && passed !== text && folded("As it was passed on", passed),
      ),
    ),
  );
}

/** A long text's start and end. The end is where its answer is. */
function ends(text, limit = SHORT_TEXT) {
  const letters = [...text];
  if (letters.length <= limit) return text;
  return `${letters.slice(0, limit / 2).join("")} … ${letters.slice(-limit / 3).join("")}`;
}

function voteTable({ ballots, winner, tie }, team) {
  const buckets = new Map();
  for (const ballot of ballots) {
    buckets.set(ballot.bucket, [...(buckets.get(ballot.bucket) ?? []), ballot]);
  }
  const weight = (votes) => (votes[0].bucket === null ? 0 : votes.length);
  const row = (votes) => {
    const [{ answer, bucket, member }] = votes;
    const state = bucket === null ? "abstained" : member === winner ? "won" : "lost";
    return h(
      "li",
      { "data-state": state, "--share": votes.length / ballots.length },
      h("p.choice", { dir: "auto" }, bucket === null ? "Abstained" : answer),
      h("p.count", `${votes.length} of ${ballots.length}`, state === "won" && " · chosen"),
      h("div.share"),
      h(
        "div.seats",
        votes.map((ballot) => memberChip(ballot.member, team)),
      ),
    );
  };
  return [
    h("h2", "Vote"),
    h("ol.vote", [...buckets.values()].sort((a, b) => weight(b) - weight(a)).map(row)),
    tie && h("p.quiet", "A tie goes to the answer of the earliest member."),
  ];
}
