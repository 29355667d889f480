"""Nothing simulated is sent to a hub or a tracker. The real clients talk to a mock on loopback."""

import json
import os

import pytest

from ci.tests.helpers.children import LOOP, everything_in
from ci.tests.helpers.libraries import with_the_libraries
from ci.tests.helpers.processes import python

pytestmark = pytest.mark.slow


def command(script, tmp_path, *options, **environment):
    (project := tmp_path / "project").mkdir(exist_ok=True)
    (tmp_path / "mine.py").write_text(LOOP + script)
    words = "--json", tmp_path / "figures.json", *options, tmp_path / "mine.py"
    run = python("-m", "drygpu", *words, cwd=project, NO_PROXY="127.0.0.1", **environment)
    assert not everything_in(project)
    return json.loads((tmp_path / "figures.json").read_bytes()) | {
        "printed": run.stdout + run.stderr
    }


@pytest.mark.parametrize("options", [[], ["--allow-network"]])
def test_the_hub_downloads_into_its_real_cache_and_takes_no_upload(tmp_path, mock, options):
    address, requests = mock
    script = """
import huggingface_hub as hub
hub.hf_hub_download("some/model", "config.json"), step()
for upload in (
    lambda: hub.create_repo("my/model"),
    lambda: hub.upload_file(path_or_fileobj=b"", path_in_repo="x", repo_id="my/model"),
    lambda: hub.HfApi().run_as_future(hub.create_repo, "my/model"),
):
    try:
        upload()
    except RuntimeError as error:
        print("refused" * ("uploads nothing" in str(error)))
"""
    settings = dict(HF_ENDPOINT=address, HF_HOME=tmp_path / "cache", HF_TOKEN="none")
    figures = command(script, tmp_path, *options, HF_HUB_CACHE=tmp_path / "cache/hub", **settings)
    assert figures["printed"].count("refused\n") == 3 and figures["verdict"] == "cannot tell"
    assert {method for method, _ in requests} == {"HEAD", "GET"}
    assert [each.read_text() for each in tmp_path.glob("cache/hub/**/config.json")] == ["{}"]
    offline = "import huggingface_hub as hub; hub.hf_hub_download('some/model', 'config.json')"
    run = python("-c", offline, HF_HUB_CACHE=tmp_path / "cache/hub", HF_HUB_OFFLINE=1)
    assert run.returncode == 0, run.stderr


TRACKERS = """
import os, mlflow, wandb
wandb.login(key="k" * 40), wandb.init(project="mine", mode="online")
mlflow.set_tracking_uri(os.environ["WANDB_BASE_URL"]), mlflow.set_experiment("mine")
with mlflow.start_run():
    for _ in range(4):
        step(), wandb.log({"loss": model.weight.sum().item()}), mlflow.log_metric("loss", 1.0)
wandb.finish()
"""


def test_trackers_are_switched_off_under_the_command(tmp_path, mock):
    address, requests = mock
    settings = dict(WANDB_BASE_URL=address, WANDB_ERROR_REPORTING="false")
    figures = command(TRACKERS, tmp_path, "--python", with_the_libraries(), **settings)
    assert (figures["verdict"], figures["steps"], requests) == ("fits", 4, []), figures["printed"]


def test_and_in_a_block(tmp_path, mock):
    address, requests = mock
    program = f"""
from lib.measure import simulated_card
with simulated_card():
    exec({LOOP + TRACKERS!r})
import mlflow
try:
    mlflow.search_experiments()
except Exception:
    pass
"""
    settings = dict(WANDB_BASE_URL=address, WANDB_ERROR_REPORTING="false", NO_PROXY="127.0.0.1")
    settings |= dict(MLFLOW_DISABLE_TELEMETRY="true", TMPDIR=tmp_path, HOME=tmp_path)
    run = python("-c", program, cwd=tmp_path, interpreter=with_the_libraries(), **settings)
    assert run.returncode == 0, run.stderr
    # The call after the block shows that the mock would have heard the others.
    assert [os.path.basename(path) for _, path in requests] == ["search"]
