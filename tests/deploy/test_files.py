"""Validates the deployment files with the programs that consume them."""

import json
import re
import shutil
import urllib.parse
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml

from poolserve.cli.serve import command as serve
from poolserve.service.settings import Settings, create_settings
from support.servers import POOLSERVE_COMMAND, fetch_url, wait_until
from support.subprocesses import (
    DEPLOY_DIRECTORY,
    REPOSITORY_ROOT,
    find_free_ports,
    requires_programs,
    run_command,
    start_process,
)

ALERT_RULES_PATH = DEPLOY_DIRECTORY / "prometheus/alerts.yml"


def parse_settings(environment, monkeypatch):
    """Return the `Settings` for `environment`, in which every variable must be a setting."""
    assert set(environment) <= {option.envvar for option in serve.params}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return Settings(**serve.make_context("serve", []).params)


def parse_container_settings(container, monkeypatch):
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    return parse_settings(environment, monkeypatch)


def load_compose_services(*names):
    flags = [f"--file={DEPLOY_DIRECTORY / name}" for name in names]
    config = run_command("docker-compose", *flags, "--profile=loadtest", "config")
    return yaml.safe_load(config)["services"]


@requires_programs("docker-compose")
def test_compose_services_are_read_only_and_bound_to_loopback(monkeypatch):
    services = load_compose_services("compose.yaml")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for service in services.values():
        assert service["read_only"]
        assert not any("PASSWORD" in name for name in service.get("environment", {}))
        mounts = [mount for mount in service["volumes"] if mount["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in mounts)
    replica = services["poolserve"]
    settings = parse_settings(replica["environment"], monkeypatch)
    assert str(settings.socket_dir) == services["loadtest"]["volumes"][0]["target"]
    memory_limit_bytes = int(replica["deploy"]["resources"]["limits"]["memory"])
    assert not any("BYTES" in name for name in replica["environment"])  # They follow the limit.
    limits = create_settings({"workers": settings.workers}, memory_limit_bytes).limits
    assert limits.max_queued_bytes + limits.max_shared_bytes < memory_limit_bytes


@requires_programs("docker-compose")
def test_compose_gpu_override_reserves_gpus():
    replica = load_compose_services("compose.yaml", "compose.gpu.yaml")["poolserve"]
    assert replica["build"]["target"] == "cuda"
    assert replica["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@requires_programs("kubectl")
@pytest.mark.parametrize(
    ("directory", "tag", "gpu_count"), [("base", "cpu", None), ("gpu", "cuda", 1)]
)
def test_kubernetes_manifests_are_consistent(directory, tag, gpu_count, monkeypatch):
    documents = yaml.safe_load_all(
        run_command("kubectl", "kustomize", DEPLOY_DIRECTORY / "kubernetes" / directory)
    )
    specs = {document["kind"]: document["spec"] for document in documents}
    pod = specs["Deployment"]["template"]
    [container] = pod["spec"]["containers"]
    assert container["image"] == f"poolserve:{tag}"
    assert container["resources"]["limits"].get("nvidia.com/gpu") == gpu_count
    assert specs["Service"]["clusterIP"] == "None"
    assert specs["Service"]["selector"] == pod["metadata"]["labels"]
    assert specs["PodDisruptionBudget"]["selector"] == specs["Deployment"]["selector"]
    assert specs["HorizontalPodAutoscaler"]["minReplicas"] > 1
    settings = parse_container_settings(container, monkeypatch)
    pre_stop_seconds = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pre_stop_seconds + settings.grace_seconds < pod["spec"]["terminationGracePeriodSeconds"]


@requires_programs("kubectl")
def test_gpu_overlay_uses_the_cuda_tag_of_a_renamed_image(tmp_path, monkeypatch):
    shutil.copytree(DEPLOY_DIRECTORY / "kubernetes", tmp_path, dirs_exist_ok=True)
    base, name = tmp_path / "base/kustomization.yaml", "registry.example:5000/team/pooling"
    images = [{"name": "poolserve", "newName": name, "newTag": "cpu"}]
    base.write_text(json.dumps(yaml.safe_load(base.read_text()) | {"images": images}))
    documents = yaml.safe_load_all(run_command("kubectl", "kustomize", tmp_path / "gpu"))
    [deployment] = [document for document in documents if document["kind"] == "Deployment"]
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"{name}:cuda"
    assert parse_container_settings(container, monkeypatch).device == "cuda"


def test_ptx_cache_fits_the_pods_temporary_volume():
    cuda_stage = (
        (REPOSITORY_ROOT / "Dockerfile").read_text().split("AS cuda\n")[1].split("FROM ")[0]
    )
    cache_bytes = int(re.search(r"CUDA_CACHE_MAXSIZE=(\d+)", cuda_stage)[1])
    deployment = yaml.safe_load((DEPLOY_DIRECTORY / "kubernetes/base/deployment.yaml").read_text())
    [volume] = deployment["spec"]["template"]["spec"]["volumes"]
    assert 2 * cache_bytes <= int(volume["emptyDir"]["sizeLimit"].removesuffix("Mi")) << 20


@requires_programs("promtool")
def test_promtool_accepts_the_configuration_and_its_rules():
    assert "rules found" in run_command(
        "promtool", "check", "config", ALERT_RULES_PATH.with_stem("prometheus")
    )


@requires_programs("promtool")
@pytest.mark.parametrize(
    ("alert", "series"),
    [
        (None, 'poolserve_requests_total{code="INVALID_ARGUMENT"}'),
        ("PoolserveFailing", 'poolserve_requests_total{code="INTERNAL"}'),
        ("PoolserveOverloaded", 'poolserve_requests_total{code="RESOURCE_EXHAUSTED"}'),
        ("PoolserveWorkerRestarted", "poolserve_worker_restarts_total"),
        ("PoolserveGpuFallback", "poolserve_gpu_fallbacks_total"),
        ("PoolserveDown", 'poolserve_requests_total{code="OK"}'),
    ],
)
def test_alert_rules_fire(alert, series, tmp_path):
    inputs = [{"series": series, "values": "0+60x20"}]
    if alert != "PoolserveDown":
        inputs.append({"series": "poolserve_workers_ready", "values": "1+0x20"})
    expression_test = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "15m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expression_test]}
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(ALERT_RULES_PATH)], "tests": [case]})
    )
    assert "SUCCESS" in run_command("promtool", "test", "rules", tmp_path / "test.yml")


@contextmanager
def start_prometheus(server, directory):
    """Run the shipped configuration against `server` at a short interval. Yield `run_query`."""
    config = yaml.safe_load(ALERT_RULES_PATH.with_stem("prometheus").read_text())
    config["global"]["scrape_interval"], config["rule_files"] = "500ms", [str(ALERT_RULES_PATH)]
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [server.metrics_address]}]
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{find_free_ports(1)[0]}"

    def run_query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        return json.loads(fetch_url(url))["data"]["result"]  # An invalid query raises HTTPError.

    def has_scraped():
        with suppress(OSError):
            return run_query("up == 1")

    flags = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"]
    with start_process(
        "prometheus", *flags, f"--web.listen-address={address}", "--log.level=error"
    ):
        wait_until(has_scraped)
        yield run_query


@pytest.mark.extended
@requires_programs("prometheus")
def test_dashboard_and_alert_queries_match_exported_metrics(server, tmp_path):
    dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/poolserve.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    panel_queries = [target["expr"].replace("$__rate_interval", "1m") for target in targets]
    alerts = [
        rule["expr"] for rule in yaml.safe_load(ALERT_RULES_PATH.read_text())["groups"][0]["rules"]
    ]
    with start_prometheus(server, tmp_path) as run_query:
        run_command(*POOLSERVE_COMMAND, "loadtest", server.address, "--duration=1", "--warmup=0")
        wait_until(lambda: run_query('rate(poolserve_requests_total{code="OK"}[1m]) > 0'))
        for panel_query in panel_queries:
            values = [series["value"][1] for series in run_query(panel_query)]
            assert values and "NaN" not in values, panel_query
        for alert in alerts:
            assert not run_query(alert), alert
            selectors = re.findall(r"\b(?:poolserve_\w+|up\b)(?:\{.*?\})?", alert)
            assert selectors and all(map(run_query, selectors)), alert
