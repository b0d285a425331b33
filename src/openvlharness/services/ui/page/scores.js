// Words and marks for a run's summary, and for how a row came out.

const OUTCOMES = new Map([
  ["right", { name: "Right", tone: "good", icon: "check" }],
  ["partial", { name: "Partly right", tone: "warn", icon: "half" }],
  ["wrong", { name: "Wrong", tone: "bad", icon: "cross" }],
  ["failed", { name: "Failed", tone: "warn", icon: "alert" }],
  ["unscored", { name: "Not scored", tone: "idle", icon: "dash" }],
]);

function outcomeBadge({ outcome, merit }) {
  const { name, tone, icon: iconName } = OUTCOMES.get(outcome);
  const text = outcome === "partial" ? `${Math.round(100 * merit)}%` : name;
  return h("span.badge", { "data-tone": tone, title: name }, icon(iconName), text);
}

function stateBadge({ state, stopped, error }) {
  if (state === "finished" && error) {
    return h("span.badge", { "data-tone": "bad", title: error }, "No answers");
  }
  if (state === "finished") return null;
  if (state === "running") return h("span.badge.live", { "data-tone": "busy" }, "Running");
  return h("span.badge", { "data-tone": "warn", title: stopped }, "Stopped");
}

/** A run that is under way has only the mean of its rows so far. */
function scoreOf({ score, row_mean: mean }) {
  return score ?? mean;
}

function scoreText(run) {
  return scoreOf(run)?.toFixed(1) ?? "–";
}

function intervalText({ interval, state }) {
  if (interval) return interval.map((end) => end.toFixed(1)).join(" to ");
  return state === "running" ? "so far" : "";
}

/** The score and its interval on a line from 0 to 100. */
function scoreLine(run) {
  const [score, at] = [scoreOf(run), (value) => `${Math.max(0, Math.min(100, value))}%`];
  const [low, high] = run.interval ?? [score, score];
  return h(
    "span.score-line",
    { "aria-hidden": "true" },
    score !== null && [
      h("i", { "--at": at(low), "--to": at(high) }),
      h("b", { "--at": at(score) }),
    ],
  );
}

function failedRows({ failures }) {
  return Object.values(failures).reduce((sum, { rows }) => sum + rows, 0);
}

function tokensPerRow({ tokens, done }) {
  return done ? figures(Math.round(tokens / done)) : "–";
}

function timePerRow({ seconds, done }) {
  return done ? duration(seconds / done) : "–";
}

/** In whatever currency the prices were given. */
function costText({ cost }) {
  return cost === null ? "–" : cost.toFixed(cost < 1 ? 3 : 2);
}

function runName({ model, solver }) {
  return present([lastPart(model), solver]).join(" · ") || "Predictions";
}

function runOrigin({ created, tag }) {
  const format = { dateStyle: "medium", timeStyle: "short" };
  const when = created && new Date(created).toLocaleString(undefined, format);
  return present([when, tag !== "default" && tag]).join(" · ");
}
