// Report of an optimizer job: verdict, search curve, prompt diffs and cost. Requires dom.js,
// format.js and comparison.js.

const USAGE_LABELS = { task: "Rollouts", judge: "Judging and probes", reflection: "Reflection" };
const SPLIT_LABELS = { train: "training", validation: "validation" };

/** Renders a job from the server's `job_view` data. Reuse `openKeys` to keep sections open. */
function renderJob(job, { openKeys = new Set(), renderCommand = renderTextBlock } = {}) {
  const { verdict, cell } = job;
  return h(
    "section.comparison.job",
    h("h1", `${job.method} on ${cell.task}`),
    h("p.muted", formatJobSolver(cell)),
    h(
      "div.answer",
      { "data-tone": verdict.tone },
      h("p.status.label", verdict.label),
      h("p.headline", verdict.headline),
      h("p", verdict.detail),
      job.state === "running" && renderJobProgress(job.progress),
      job.warnings.length &&
        h(
          "div.warnings",
          h("h3", "Warnings"),
          h(
            "ul",
            job.warnings.map((warning) => h("li", warning)),
          ),
        ),
      renderJobMetadata(job),
    ),
    job.command && [h("h2", "Ask with its prompts"), renderCommand(job.command)],
    job.test && renderJobTest(job.test),
    job.steps.length && [h("h2", "Score against rollouts spent"), renderSearchCurve(job)],
    h("h2", formatPromptsTitle(job)),
    job.prompts.map((prompt) => renderPromptDiff(prompt, openKeys)),
    h("h2", "Cost, including validation and test"),
    renderJobCost(job.usage),
    h(
      "p.muted.protocol",
      job.protocol_conformant
        ? "This job follows MAS-PromptBench's protocol."
        : `It departs from MAS-PromptBench's protocol: ${job.deviations.join("; ")}.`,
    ),
  );
}

function formatJobSolver({ task_model: model, topology, team_size: size, communication }) {
  const team = `${topology} team of ${size}, ${communication.replace("_", " ")} messages`;
  return `${model}, ${topology === "single" ? "one agent" : team}`;
}

function renderJobProgress({ done = 0, total = 1 }) {
  return h("progress", { value: done, max: total, "aria-label": "Progress of this phase" });
}

function renderJobMetadata(job) {
  const { train, validation, test } = job.split_sizes;
  const { baseline, incumbent } = job.selection ?? {};
  const formatPoints = (value) => value?.toFixed(1) ?? "–";
  const changed = job.prompts.some((prompt) => prompt.changed);
  const settings = Object.entries(job.method_settings).map((pair) => pair.join("="));
  const fields = [
    [
      "Rollouts",
      `${job.budget.charged.toLocaleString()} of ${job.budget.maximum.toLocaleString()}`,
    ],
    ["Train, validation, test", `${train}, ${validation}, ${pluralize(test, "row")}`],
    job.selection && [
      changed ? "Validation: seed, candidate" : "Validation",
      changed ? `${formatPoints(baseline)}, ${formatPoints(incumbent)}` : formatPoints(baseline),
    ],
    job.search?.stop_reason && ["Search ended on", job.search.stop_reason.replaceAll("_", " ")],
    ["Reflection", job.reflection_model],
    ["Optimizer seed", `${job.optimizer_seed}`],
    settings.length && ["Settings", settings.join(", ")],
  ];
  const renderField = ([name, value]) => h("div", h("dt", name), h("dd", value));
  return h("dl.metadata", fields.filter(Boolean).map(renderField));
}

function renderJobTest(test) {
  const sides = [
    { name: "Seed", value: test.baseline, interval: test.baseline_interval },
    test.interval && {
      name: "New prompts",
      value: test.deployed,
      interval: test.deployed_interval,
    },
  ];
  const { delta_pp: points, interval, p } = test;
  const difference = { points, interval, p, won: Array(test.won), lost: Array(test.lost) };
  return [
    h("h2", `Score on ${pluralize(test.rows, "test row")}, with its 95% interval`),
    renderIntervalPlot(sides.filter(Boolean), { from: 0, to: 100 }),
    interval && [
      h("h2", "Difference on the same rows, in points"),
      renderDifferencePlot([{ name: "New prompts", difference }]),
    ],
  ];
}

/**
 * Plots score against rollouts spent. Coordinates are percentages, so the plot fits any width
 * without scaling its text.
 */
function renderSearchCurve({ steps, budget }) {
  const x = (spent) => `${(100 * spent) / budget.maximum}%`;
  const y = (score) => `${100 - score}%`;
  const batches = steps.filter((step) => step.kind === "batch" && !step.off.length);
  const bestSteps = steps.filter((step) => step.kind === "lead");
  const describeStep = (step) =>
    `${step.score.toFixed(1)} on ${pluralize(step.rows, `${SPLIT_LABELS[step.split]} row`)}, ` +
    `after ${pluralize(step.spent, "rollout")}`;
  const renderDot = (step) => {
    const r = Math.min(8, 1.5 + Math.sqrt(step.rows) * 0.8);
    const attributes = { cx: x(step.spent), cy: y(step.score), r };
    return svg(`circle.${step.split}`, attributes, svg("title", describeStep(step)));
  };
  const renderLine = (kind, x1, y1, x2, y2) => svg(`line.${kind}`, { x1, y1, x2, y2 });
  const renderBestSegment = (step, index) => {
    const [next, scoreY] = [bestSteps[index + 1], y(step.score)];
    const end = x(next?.spent ?? budget.charged);
    return [
      renderLine("best", x(step.spent), scoreY, end, scoreY),
      next && renderLine("best", end, scoreY, end, y(next.score)),
    ];
  };
  const renderGridline = (score) => [
    renderLine("gridline", 0, y(score), "100%", y(score)),
    svg("text.y-tick", { x: -8, y: y(score) }, `${score}`),
  ];
  const xTicks = new Set([0, 1, 2, 3, 4].map((n) => Math.round((n * budget.maximum) / 4)));
  const renderXTick = (spent) => svg("text.x-tick", { x: x(spent), y: "100%", dy: 22 }, `${spent}`);
  const summary = bestSteps.length
    ? `The leading prompts score ${describeStep(bestSteps.at(-1))}.`
    : "No lead yet.";
  const splits = Object.keys(SPLIT_LABELS).filter((name) =>
    batches.some((batch) => batch.split === name),
  );
  return h(
    "figure.curve",
    svg(
      "svg",
      { role: "img", "aria-label": summary },
      [0, 25, 50, 75, 100].map(renderGridline),
      [...xTicks].map(renderXTick),
      bestSteps.map(renderBestSegment),
      batches.map(renderDot),
    ),
    h(
      "figcaption.muted",
      h("span.legend-key.best", "the leading prompts"),
      splits.map((name) => h(`span.legend-key.${name}`, `a batch of ${SPLIT_LABELS[name]} rows`)),
      h(
        "span",
        "The search selected on these scores, so they are optimistic. Only the test is unbiased.",
      ),
    ),
  );
}

function formatPromptsTitle({ selection, search, prompts }) {
  if (!prompts.some((prompt) => prompt.changed)) return "The seed prompts";
  if (selection?.selected_candidate) return "The chosen prompts, against the seed";
  if (selection) return "The best candidate, which was not chosen, against the seed";
  return `The ${search ? "best candidate" : "leading prompts so far"}, against the seed`;
}

function renderPromptDiff({ role, changed, diff }, openKeys) {
  const tags = { same: "span", added: "ins", removed: "del" };
  const text = h(
    "pre",
    { dir: "auto" },
    diff.map(([kind, words]) => h(tags[kind], words)),
  );
  if (!changed)
    return h(
      "div.prompt",
      renderCollapsible(openKeys, `prompt ${role}`, `${role}, unchanged`, text),
    );
  const countWords = (kind) =>
    diff.flatMap(([change, chunk]) => (change === kind && chunk.match(/\S+/g)) || []).length;
  const [added, removed] = [countWords("added"), countWords("removed")];
  const summary = `${pluralize(added, "word")} added, ${removed} removed`;
  return h("div.prompt", h("h3", role, " ", h("span.muted", summary)), text);
}

function renderJobCost(usage) {
  const columns = [
    ["Calls", (entry) => entry.calls.toLocaleString()],
    ["Tokens in", (entry) => entry.input_tokens.toLocaleString()],
    ["Tokens out", (entry) => entry.output_tokens.toLocaleString()],
    usage.total.cost !== null && ["Cost", (entry) => entry.cost?.toPrecision(3) ?? "unknown"],
  ].filter(Boolean);
  const renderRow = ([kind, name]) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      columns.map(([, cell]) => h("td", cell(usage[kind]))),
    );
  const usedKinds = Object.entries(USAGE_LABELS).filter(([kind]) => usage[kind].calls);
  const head = ["For", ...columns.map(([name]) => name)];
  return h(
    "div.usage.scroll-x",
    { tabindex: 0 },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          head.map((name) => h("th", { scope: "col" }, name)),
        ),
      ),
      h("tbody", [...usedKinds, ["total", "Total"]].map(renderRow)),
    ),
  );
}
