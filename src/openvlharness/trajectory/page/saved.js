// Entry point of a saved report: renders the data embedded in the HTML file.

(() => {
  "use strict";
  const { events } = ovlReport.parse(document.getElementById("trajectory").textContent);
  const imageUrls = JSON.parse(document.getElementById("pictures").textContent);

  const view = ovlReport.mount(document.getElementById("report"), {
    imageUrl: (id) => imageUrls[id],
  });
  view.update(events);

  if (events.length) {
    const format = { dateStyle: "long", timeStyle: "short" };
    const started = new Date(events[0].time * 1000);
    document.getElementById("date").textContent = started.toLocaleString(undefined, format);
  }
})();
