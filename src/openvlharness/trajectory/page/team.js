// Team section: the messages between members as a swimlane diagram, and the vote.

const TOPOLOGY_DESCRIPTIONS = new Map([
  ["single", "One agent answered."],
  ["independent", "The members answered separately, and then voted."],
  ["sequential", "Each stage read all the earlier ones, and the last answered."],
  ["centralized", "A manager gave out the work, and answered."],
  ["decentralized", "The members answered, read each other, answered again, and voted."],
]);
const LANE_COLOR_COUNT = 8;

/** Renders a member's name, with the number and color of its lane. */
function renderMemberChip(name, team) {
  const lane = team?.members.findIndex((member) => member.name === name) ?? -1;
  if (lane < 0) return h("span.member", name);
  return h("span.member.has-lane", getLaneStyle(lane), h("b", `${lane + 1}`), name);
}

function getLaneStyle(lane) {
  return { "--lane": `var(--lane-${lane % LANE_COLOR_COUNT})` };
}

function renderTeamSection({ team, events }, context) {
  if (!team || team.topology === "single") return null;
  const models = new Set(team.members.map((member) => member.model));
  const renderMember = ({ name, model }) => {
    return h(
      "li",
      renderMemberChip(name, team),
      models.size > 1 && h("span.muted", renderBreakable(model)),
    );
  };
  const rows = collectMessages(events).map((message) => renderMessage(message, team, context));
  const laneHeaders = team.members.map((_, lane) => h("span", getLaneStyle(lane), `${lane + 1}`));
  return h(
    "section.team",
    { "--lanes": team.members.length },
    h("h2", "Team"),
    h("p", TOPOLOGY_DESCRIPTIONS.get(team.topology)),
    h("ul.member-list", team.members.map(renderMember)),
    team.off.length && h("p.muted", `Switched off: ${team.off.join(", ")}`),
    rows.length && h("div.lanes.lane-headers", { "aria-hidden": "true" }, laneHeaders),
    rows.length && h("ol.messages", rows),
    filterBodies(events, "voted").map((vote) => renderVote(vote, team)),
  );
}

/** Returns the members' reports and instructions. Concurrent messages are sorted by lane. */
function collectMessages(events) {
  const handoffs = new Map(filterBodies(events, "handed_off").map((body) => [body.report, body]));
  const messages = events.flatMap(({ id, member, body }) => {
    const from = member.at(-1);
    if (body.type === "handed_off" && body.kind === "instructions") return { id, from, ...body };
    if (body.type !== "reported") return [];
    return { id, from, ...body, to: handoffs.get(id)?.to ?? [], forwarded: handoffs.get(id)?.text };
  });
  const { topology, members } = filterBodies(events, "team_formed")[0];
  if (!["independent", "decentralized"].includes(topology)) return messages;
  const lane = ({ from }) => members.findIndex((member) => member.name === from);
  return messages.sort((a, b) => a.turn - b.turn || lane(a) - lane(b));
}

function renderMessage(message, team, context) {
  const { id, from, to, text, forwarded, problems, error } = message;
  const names = team.members.map((member) => member.name);
  const lanes = [from, ...to].map((name) => names.indexOf(name));
  const [first, last] = [Math.min(...lanes), Math.max(...lanes)];
  const renderLaneCell = (name, lane) => {
    const role = name === from ? "sender" : to.includes(name) ? "reader" : null;
    const within = lane >= first && lane <= last;
    const joins = within ? compact([lane > first && "left", lane < last && "right"]) : [];
    return h("span", { "data-part": role, "data-joins": joins.join(" "), ...getLaneStyle(lane) });
  };
  const toAll = to.length > 2 && to.length === names.length - 1;
  const recipients = toAll ? "all the others" : to.join(", ");
  const kind = message.kind === "instructions" ? "instructions" : null;
  const round = team.topology === "decentralized" && `round ${message.turn + 1}`;
  const content = text.replace(/<answer>([^]*?)<\/answer>/gi, "$1").trim();
  const collapsible = (title, fullText) =>
    renderCollapsible(context.openKeys, `${id} ${title}`, title, renderTextBlock(fullText));
  const more = problems.length > 1 ? `, and ${problems.length - 1} more` : "";
  const formatError = problems.length && problems[0] + more;
  const sender = { "--sender": getLaneStyle(lanes[0])["--lane"] };
  return h(
    "li.message",
    h("div.lanes", { "aria-hidden": "true", ...sender }, names.map(renderLaneCell)),
    h(
      "div.stack",
      h(
        "header",
        h("strong", from),
        recipients && h("span", ` → ${recipients}`),
        (kind || round) && h("span.muted", kind || round),
      ),
      error && h("p.error-message", error),
      content && h("p.prose", { dir: "auto" }, truncateMiddle(content)),
      formatError && text && renderNote({ text: `Not a well-formed report: ${formatError}` }),
      h(
        "div.details-group",
        content.length > MAX_INLINE_CHARS && collapsible("Whole message", text),
        forwarded && forwarded !== text && collapsible("As forwarded", forwarded),
      ),
    ),
  );
}

/** Cuts the middle out of a long text. The end is kept because it holds the answer. */
function truncateMiddle(text, limit = MAX_INLINE_CHARS) {
  const characters = [...text];
  if (characters.length <= limit) return text;
  return `${characters.slice(0, limit / 2).join("")} … ${characters.slice(-limit / 3).join("")}`;
}

function renderVote({ ballots, winner, tie }, team) {
  const buckets = new Map();
  for (const ballot of ballots) {
    buckets.set(ballot.bucket, [...(buckets.get(ballot.bucket) ?? []), ballot]);
  }
  const weight = (votes) => (votes[0].bucket === null ? 0 : votes.length);
  const renderRow = (votes) => {
    const [{ answer, bucket, member }] = votes;
    const state = bucket === null ? "abstained" : member === winner ? "won" : "lost";
    return h(
      "li",
      { "data-state": state, "--fraction": votes.length / ballots.length },
      h("p.choice", { dir: "auto" }, bucket === null ? "Abstained" : answer),
      h("p.count", `${votes.length} of ${ballots.length}`, state === "won" && " · chosen"),
      h("div.vote-bar"),
      h(
        "div.member-list",
        votes.map((ballot) => renderMemberChip(ballot.member, team)),
      ),
    );
  };
  return [
    h("h2", "Vote"),
    h("ol.vote", [...buckets.values()].sort((a, b) => weight(b) - weight(a)).map(renderRow)),
    tie && h("p.muted", "A tie goes to the answer of the earliest member."),
  ];
}
