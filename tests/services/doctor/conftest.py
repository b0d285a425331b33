import json
import os
import re
import subprocess
import sys
import threading

import pytest

from openvlharness.cli.main import run
from tests.hub.test_models import Hub


def parse_findings(output):
    """Each subject's verdict and text."""
    lines = re.findall(r"^(ok|warning|FAILED) +(.{19}) (.*)", output, re.MULTILINE)
    return {subject.strip(): (verdict, text) for verdict, subject, text in lines}


@pytest.fixture
def config_file(tmp_path):
    def write(config):
        (file := tmp_path / "config.json").write_text(json.dumps(config))
        return str(file)

    return write


@pytest.fixture
def run_doctor(config_file, capsys):
    """Run `ovl doctor` on a configuration, and return its exit status and findings."""

    def command(config, *options):
        status = run(["doctor", "--config", config_file(config), *options])
        output = capsys.readouterr()
        assert "sk-secret" not in output.out + output.err
        return status, parse_findings(output.out)

    return command


@pytest.fixture
def hub(tmp_path, config_file):
    """A model hub on loopback. `hub.ovl` runs a command against it, with an empty cache."""
    pytest.importorskip("transformers")

    def ovl(command, config, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        ours = {"HF_HOME": str(server.home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        ours |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-m", "openvlharness", command, "--config", config_file(config)],
            env=kept | ours | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert "Traceback" not in done.stderr
        return done.returncode, parse_findings(done.stdout)

    with Hub(tmp_path / "home") as server:
        server.ovl = ovl
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
