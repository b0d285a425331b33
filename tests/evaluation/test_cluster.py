import os
import threading
from pathlib import Path

import psutil

from tests.support.evaluations import (
    PICTURE,
    doubling_model,
    read_stored_results,
    row_number_in,
    write_doubling_dataset,
)
from tests.support.providers import request_images, zoom_reply
from tests.support.second_account import as_other_account, needs_root

CALL_EACH_PORT = """
def received(port, secure):
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=30) as plain:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            link = context.wrap_socket(plain) if secure else plain
            link.sendall(b"GET /health HTTP/1.0\\r\\n\\r\\n")
            return len(link.recv(100))
    except (ssl.SSLError, ConnectionError):
        return 0
print([[received(port, secure) for secure in (False, True)] for port in given])
"""


def comparable_results(work_dir):
    results = read_stored_results(Path(work_dir)).values()
    return [(r.id, r.status, r.prediction, r.tools, r.pictures, r.digest) for r in results]


def test_two_workers_give_a_local_runs_results_though_one_is_killed(provider, run_eval, tmp_path):
    data, answer = (
        write_doubling_dataset(tmp_path / "rows.jsonl", 24, image=PICTURE),
        doubling_model(wrong={2, 11}),
    )

    def reply(body):
        return answer(body) if len(request_images(body)) > 1 else zoom_reply()

    callers, listeners, killed, lock = set(), set(), [], threading.Lock()

    def deadly(body):
        port = int(server.url.rpartition(":")[2])
        with lock:
            if row_number_in(body) == 12 and not killed:
                for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                    for link in process.net_connections():
                        listeners.update([link.laddr.ip] * (link.status == "LISTEN"))
                        if link.raddr and link.raddr.port == port:
                            callers.add(process)
                killed.append(victim := max(callers, key=lambda process: process.pid))
                assert victim.pid != os.getpid()
                victim.kill()
        return reply(body)

    local = run_eval(provider(reply), data, "--work-dir", "local", "--json")
    server = provider(deadly)
    spread = run_eval(server, data, "--work-dir", "spread", "--workers", 2, "--json")
    assert (spread.status, len(killed), listeners) == (0, 1, {"127.0.0.1"})
    assert comparable_results("spread") == comparable_results("local")
    assert spread.summary["breakdowns"] == local.summary["breakdowns"]
    assert len(list(spread.folder.glob("full_trajectories/*.json"))) == 24


@needs_root
def test_another_account_gets_nothing_from_a_local_clusters_ports(provider, run_eval, tmp_path):
    def listening_ports():
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        links = [link for process in ours for link in process.net_connections()]
        return {link.laddr.port for link in links if link.status == "LISTEN"}

    replies = []

    def reply(body):
        replies.extend(as_other_account(CALL_EACH_PORT, sorted(listening_ports() - before)))
        return doubling_model()(body)

    server, data = provider(reply), write_doubling_dataset(tmp_path / "rows.jsonl", 1)
    before = listening_ports()
    assert run_eval(server, data, "--workers", 1).status == 0
    # The scheduler, the worker and its supervisor. With no certificate, each hangs up.
    assert replies == [[0, 0]] * 3


def test_a_scheduler_of_the_users_own_is_left_as_it_was(provider, run_eval, ten_row_dataset):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        Client(cluster) as client,
    ):
        flags = "--scheduler", cluster.scheduler_address, "--json"
        assert (
            run_eval(provider(doubling_model(wrong={3})), ten_row_dataset, *flags).summary["score"]
            == 90
        )
        (plugins,) = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert not [name for name in plugins if "openvlharness" in name]


def test_workers_import_nothing_from_the_current_folder(provider, run_eval, tmp_path):
    for name in ("multiprocessing", "pickle", "selectors"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    data = write_doubling_dataset(tmp_path / "rows.jsonl", 1)
    assert run_eval(provider(doubling_model()), data, "--workers", 1).status == 0
    assert not Path("imported").exists()
