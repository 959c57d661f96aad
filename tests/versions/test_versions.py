"""Jobs on older versions of TensorFlow give the same results on paramd as on ps tasks of their own version."""

import contextlib
import functools
import json
import subprocess
from pathlib import Path

import pytest

from harness.jobs import JOBS, differences
from harness.tasks import ROOT, Daemon, Process, environment, free_addresses, wait_for

HERE = Path(__file__).parent
ENVIRONMENTS = {"1.14": "tf1", "2.4": "tf-2.4", "2.15": "tf-2.15", "2.19": "tf"}
READY = "the tasks are listening"
LOOP_CASES = ["loops_across_tasks", "loops_of_an_older_graph", "gradients_of_v1_loops"]
COMMON_CASES = [*LOOP_CASES, "linear", "mlp", "widedeep", "sync", "optimizers", "checkpoint", "tables", "sessions"]
COMMON_CASES += ["control", "trace", "errors"]
GRAPH_CASES = {
    "1.14": COMMON_CASES,  # It has no variables of some types that "tensors" tries.
    "2.4": [*COMMON_CASES, "tensors"],  # Its tf.function lacks an option that "functions" needs.
    "2.15": [*COMMON_CASES, "tensors", "functions"],
    "2.19": LOOP_CASES,  # tests/interop has the others.
}


@functools.cache
def python_of(version):
    return subprocess.check_output([ROOT / "deploy/python-env", ENVIRONMENTS[version]], text=True).strip()


@contextlib.contextmanager
def stock_tasks(version, cluster):
    tasks = Process([python_of(version), HERE / "stock_ps.py", json.dumps(cluster)])
    try:
        wait_for(lambda: READY in tasks.log() or tasks.process.poll() is not None, "the stock tasks", timeout=600)
        assert READY in tasks.log(), tasks.log()
        yield
    finally:
        tasks.kill()


@contextlib.contextmanager
def paramd_tasks(_, cluster):
    with Daemon.in_cluster(cluster, "ps", 0), Daemon.in_cluster(cluster, "ps", 1):
        yield


def run_on_both(version, jobs, run):
    """Gives what `run(cluster)` returns with stock's two ps tasks, and with paramd's. Each of `jobs` has one task."""
    results = []
    for ps_tasks in (stock_tasks, paramd_tasks):
        cluster = {"ps": free_addresses(2)} | {job: free_addresses(1) for job in jobs}
        with ps_tasks(version, cluster):
            results.append(run(cluster))
    return results


def output_of(version, *arguments, **variables):
    variables = environment(PYTHONPATH=f"{JOBS}:{JOBS.parent}", NO_GCE_CHECK="true", **variables)
    command = [python_of(version), "-B", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def graph_results(version, cases):
    def run(cluster):
        # By this name alone, 1.14 finds itself in a cluster that a session brings.
        cluster["worker"] = [address.replace("127.0.0.1", "localhost") for address in cluster["worker"]]
        return output_of(version, HERE / "graph_cases.py", *cases, "--cluster", json.dumps(cluster))

    return run_on_both(version, ["worker"], run)


@pytest.mark.parametrize(("version", "case"), [(v, case) for v, cases in GRAPH_CASES.items() for case in cases])
def test_graph_job(version, case, request):
    # All the chosen cases of a version share one process.
    chosen = [item.callspec.params for item in request.session.items if item.originalname == "test_graph_job"]
    cases = tuple(params["case"] for params in chosen if params["version"] == version)
    expected, actual = (results[case] for results in graph_results(version, cases))
    assert "failed" not in expected, expected["failed"]
    assert "failed" not in actual, actual["failed"]
    if (version, case) == ("2.4", "optimizers"):
        # Alone among these versions, its dense Ftrl with shrinkage keeps a slot multiplied by the learning rate.
        for kind, result in expected.items():
            name = f"{kind}/{kind}/ftrl_shrinkage/dense/Ftrl_1"
            result["variables"][name] = [[value / 0.5] for (value,) in result["variables"][name]]
    assert list(differences(expected, actual)) == []


@pytest.mark.parametrize("version", ["1.14", "2.4", "2.15"])
def test_the_estimator_example(version, tmp_path_factory):
    def run(cluster):
        config = json.dumps({"cluster": cluster, "task": {"type": "chief", "index": 0}})
        folder = tmp_path_factory.mktemp("model")
        return output_of(version, ROOT / "examples/estimator.py", folder, "--steps", "200", TF_CONFIG=config)

    expected, actual = run_on_both(version, ["chief"], run)
    assert actual["global_step"] == 200 and actual["auc"] > 0.9
    assert list(differences(expected, actual)) == []


@pytest.mark.parametrize("version", ["2.4", "2.15"])
def test_keras_in_a_custom_loop(version):
    def run(cluster):
        return output_of(version, HERE / "strategy_loop.py", "--cluster", json.dumps(cluster))

    expected, actual = run_on_both(version, ["chief", "worker"], run)
    assert actual["losses"][4] < actual["losses"][0]
    assert list(differences(expected, actual)) == []


@pytest.mark.parametrize("version", ["2.15"])
def test_keras_fit(version):
    def run(cluster):
        flags = ["--ps", ",".join(cluster["ps"]), "--worker", cluster["worker"][0]]
        return output_of(version, JOBS / "keras_jobs.py", *flags)

    expected, actual = run_on_both(version, ["worker"], run)
    assert expected and not {name: result for name, result in expected.items() if "failed" in result}
    assert list(differences(expected, actual)) == []
