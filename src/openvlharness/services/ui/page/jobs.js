// Optimizer jobs: their list, and one of them as the saved page draws it.

function jobList(jobs) {
  const item = ({ at, method, cell, optimizer_seed: seed, verdict }) => {
    const badge = verdict.tone === "busy" ? "span.badge.live" : "span.badge";
    return h(
      "li",
      h(
        "a.item",
        { href: address("job", { at }) },
        h(
          "div.words",
          h("p.asked", `${method} on ${cell.task}`),
          h("p.answers", verdict.headline),
          h("p.quiet.about", `${jobSolver(cell)} · seed ${seed} · ${at}`),
        ),
        h(badge, { "data-tone": verdict.tone }, verdict.label),
      ),
    );
  };
  return h("section", h("h2", "Prompt optimization"), h("ul.list.jobs", jobs.map(item)));
}

async function optimizerView(query, signal) {
  const [at, opened, built] = [query.get("at") ?? "", new Set(), new Built()];
  const href = serverUrl("api/job/prompts", { at });
  const save = button(".plain", "save", "Save prompts", { href, download: "" });
  const body = h("div");
  let job;

  async function load() {
    const reply = await fromServer("job", { at }, signal);
    job = reply.job;
    save.hidden = !reply.has_prompts;
    setChildren(
      body,
      built.get("job", JSON.stringify(job), () => jobView(job, { opened })),
    );
  }

  await load();
  keepFresh(signal, REFRESH_SECONDS, () => job.state !== "finished" && load());
  const node = h("div.page.compared", toolbar([["Runs", address("runs")], [at]], save), body);
  return { title: `${job.method} on ${job.cell.task}`, section: "runs", node };
}
