"""The services of docker-compose.yml as local processes, scraped by a real Prometheus."""

import json
import subprocess
import sys
from urllib.parse import urlencode

import pytest
import yaml

from tests.conftest import find_program
from tests.support.processes import (
    ROOT,
    TRACKBUS_COMMAND,
    Process,
    fetch_url,
    find_free_port,
    make_environment,
    wait_until,
)
from trackbus.topology import STAGES

PANELS_THAT_MAY_BE_EMPTY = {"GPU memory", "Alerts firing", "Frames skipped per second"}
TOKEN = "a-token-for-the-test"


@pytest.fixture(scope="module")
def services():
    command = [find_program("docker-compose"), "--profile", "*", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=make_environment(TRACKBUS_TOKEN=TOKEN)))[
        "services"
    ]


def test_promtool_passes_the_configuration_and_the_alerts_unit_tests():
    for arguments in ("check config monitoring/prometheus.yml", "test rules tests/fixtures/alerts.test.yml"):
        assert subprocess.run([find_program("promtool"), *arguments.split()], cwd=ROOT).returncode == 0


def test_services_have_health_checks_and_open_ports_on_loopback_only(services):
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_every_stage_runs_in_a_service_that_prometheus_scrapes(services):
    trackbus_services = {name for name, service in services.items() if "build" in service}
    (scrape_config,) = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())["scrape_configs"]
    assert set(scrape_config["dns_sd_configs"][0]["names"]) == trackbus_services
    assert {word for name in trackbus_services for word in services[name]["command"]} >= {*STAGES, "history"}


def start_service(deployment, name, service):
    """Only the addresses differ: what a container binds on its own network is bound to loopback."""
    port = find_free_port()
    command = [argument.replace("0.0.0.0", "127.0.0.1") for argument in service["command"]]
    command = [str(ROOT / argument) if argument.startswith("examples/") else argument for argument in command]
    local_variables = {name: deployment.variables[name] for name in ("TRACKBUS_BOOTSTRAP", "TRACKBUS_PREFIX")}
    local_variables |= {"TRACKBUS_METRICS_HOST": "127.0.0.1", "TRACKBUS_METRICS_PORT": str(port), "TRACKBUS_PORT": "0"}
    local_variables["TRACKBUS_OUT"] = str(deployment.directory / "out")
    log_path = deployment.directory / f"{name}.log"
    process = deployment.enter_context(
        Process([*TRACKBUS_COMMAND, *command], log_path, port, **service["environment"] | local_variables)
    ).wait_until_ready(300)
    subprocess.run(
        [sys.executable, *service["healthcheck"]["test"][2:]], env=make_environment(**local_variables), check=True
    )
    return process


@pytest.mark.kafka
def test_prometheus_fills_the_dashboard_and_fires_alerts_for_the_composed_services(services, deploy, tmp_path):
    deployment = deploy()
    port = find_free_port()
    names = ["page", "history", "analytics", "identity", "l2", "detect", "producer"]
    assert {name for name, service in services.items() if "build" in service} == {*names, "detect-gpu"}
    processes = {name: start_service(deployment, name, services[name]) for name in names}
    tracks = deployment.start_reader("tracks")
    targets = [f"127.0.0.1:{process.port}" for process in processes.values()]
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "monitoring/alerts.yml")],
        "scrape_configs": [{"job_name": "trackbus", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(configuration))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    deployment.enter_context(
        Process(
            [find_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"], tmp_path / "prometheus.log"
        )
    )

    def query_prometheus(text):
        response = wait_until(
            lambda: fetch_url(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': text})}"), 30, text
        )
        return [series["metric"] for series in json.loads(response)["data"]["result"] if series["value"][1] != "NaN"]

    for panel in json.loads((ROOT / "monitoring/grafana/dashboards/trackbus.json").read_text())["panels"]:
        for text in (target["expr"] for target in panel["targets"]):
            wait_until(
                lambda text=text, panel=panel: query_prometheus(text) or panel["title"] in PANELS_THAT_MAY_BE_EMPTY,
                90,
                text,
                1,
            )
    for name in ("ready", "consumer_lag_records", "commits_total", "batch_seconds_count"):
        assert {series["stage"] for series in query_prometheus(f"trackbus_{name}")} >= {*STAGES, "history"}, name
    for target in targets:
        metrics = fetch_url(f"http://{target}/metrics")
        subprocess.run([find_program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)
    assert query_prometheus('ALERTS{alertstate="firing"}') == []

    processes["producer"].stop()
    tracks.wait_for_events(2)
    sent_count = int(processes["producer"].log.split("sent ")[1].split()[0].replace(",", ""))
    detect = processes["detect"]
    assert detect.get_metric("frames_received_total", stage="detect") == sent_count
    assert sent_count - detect.get_metric("frames_skipped_total") == len(tracks.select_events())
    for stage, process in (("l1", detect), ("l2", processes["l2"])):
        for name in ("frames_received_total", "frames_published_total"):
            assert process.get_metric(name, stage=stage) == len(tracks.select_events())
    wait_until(
        lambda: len(query_prometheus('ALERTS{alertname="CameraSilent",alertstate="firing"}')) == 2, poll_interval=1
    )
    assert query_prometheus(f'ALERTS{{alertname="WorkerDown",alertstate="firing",instance="{targets[-1]}"}}')


@pytest.mark.kafka
@pytest.mark.models
def test_gpu_service_detects_with_or_without_a_gpu(services, deploy):
    deployment = deploy()
    worker = start_service(deployment, "detect-gpu", services["detect-gpu"])
    deployment.start("produce", "sim://1/0?seconds=0.2&width=320", "--no-wait").wait_for_success()
    deployment.start_reader("detections").wait_for_events(1)
    assert worker.get_metric("detector_runs_total") >= 1


@pytest.mark.kafka
def test_camera_series_move_with_their_partition(deploy):
    deployment = deploy()
    (first,) = deployment.start_workers("detect")
    deployment.start("produce", *(f"c{n}=sim://1/0?live=1&seconds=0&pixels=0&fps=5" for n in range(8)))

    def get_cameras(worker):
        return {sample.labels.get("camera") for sample in worker.get_samples()} - {None}

    wait_until(lambda: len(get_cameras(first)) == 8)
    (second,) = deployment.start_workers("detect")
    wait_until(lambda: get_cameras(second) and len(get_cameras(first) | get_cameras(second)) == 8)
    assert get_cameras(first) and not get_cameras(first) & get_cameras(second)
