"""A job as one HTML page that needs nothing else."""

from __future__ import annotations

from openvlharness.base.files import write_atomically
from openvlharness.base.json_text import to_json
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.view import job_view
from openvlharness.trajectory.saved import bundle, saved_page, styles

SCRIPTS = ("dom", "format", "comparison", "job")
STYLES = ("base", "charts")
START = """const job = JSON.parse(document.getElementById("job").textContent);
document.getElementById("report").append(renderJob(job));"""


def write_page(folder: JobFolder) -> None:
    view = job_view(folder.path, running=False)
    title = f"{view['method']} on {view['cell']['task']}"
    plain = [title, "{label}: {headline}. {detail}".format(**view["verdict"])]
    page = saved_page(title, {"job": to_json(view)}, bundle(SCRIPTS, START), styles(STYLES), plain)
    write_atomically(folder.page, page.encode())
