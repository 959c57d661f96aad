"""Makes the manual's tables of figures and the README's chart from the results in build/bench.

    make bench-report ARGS="[--publish]"

It prints the tables, and draws build/bench/cost.svg. --publish also puts the chart in docs/, and each table between
the lines <!-- figures: NAME --> and <!-- end --> in README.md and docs/performance.md.
What has no results stays as it is.
"""

import argparse
import os
import re

import chart
from harness.tasks import ROOT
from results import FOLDER, load

PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]


def whole(number):
    return f"{number:,.0f}"


def short(number):
    """With two significant digits, or as a whole number."""
    return f"{number:.{2 if number < 1 else 1 if number < 10 else 0}f}"


def costs_and_ratio(rounds, over, under):
    return [whole(rounds.median(over)), whole(rounds.median(under)), short(rounds.ratio(over, under))]


# ---- Tables. Each yields its heading and then its rows. ----


def headline():
    def milliseconds(rounds, name):
        return f"{short(rounds.median(name) / 1000)} ms"

    def microseconds(rounds, name):
        return f"{whole(rounds.median(name))} µs"

    yield ["CPU time for", "paramd", "Beside"]
    for label, rounds, show, ours, others in [
        ("A PyTorch step on 26 tables, client and daemon", load("torch", "train2048"), milliseconds, "paramd",
         {"local": "with local `EmbeddingBag`s"}),
        ("A Keras step on 26 tables, all tasks", load("keras", "step"), milliseconds, "layers",
         {"stock": "on stock TensorFlow"}),
        ("Serving 256 rows from each of 26 tables, client and server", load("serving", "batch256"), milliseconds,
         "follower", {"Valkey": "on Valkey"}),
        ("The ps alone, in an unchanged Keras job's step", load("strategy", "adagrad"), milliseconds, "paramd",
         {"stock": "on stock TensorFlow"}),
        ("The server in the smallest call", load("native", "echo"), microseconds, "Star",
         {"floor": "for a bare TCP echo", "stock": "on stock TensorFlow"}),
    ]:  # fmt: skip
        yield [label, show(rounds, ours), ", ".join(f"{show(rounds, name)} {where}" for name, where in others.items())]


def tables():
    yield ["Step", "paramd, µs", "Bare server, µs", "Ratio"]
    for name, label in {
        "one": "4,096 ids from a table of 1M x 64",
        "many": "2,048 ids from each of 26 tables of 100k x 16",
        "small": "The same with 128 ids",
    }.items():
        yield [label, *costs_and_ratio(load("tables", name), "paramd", "floor")]


def torch():
    yield ["Step", "paramd, µs", "Local PyTorch, µs", "Ratio"]
    labels = {"train2048": "Training, batch 2,048", "train256": "Training, batch 256", "infer1": "Inference, batch 1"}
    for name, label in labels.items():
        yield [label, *costs_and_ratio(load("torch", name), "paramd", "local")]


def keras():
    rounds = load("keras", "step")
    yield ["Embeddings", "CPU, µs", "Over stock"]
    for name, label in {
        "stock": "Keras's, on a stock ps",
        "paramd ps": "Keras's, with paramd as the ps",
        "layers": "paramd's layers",
        "no tables": "None, as a floor",
    }.items():
        yield [label, whole(rounds.median(name)), short(rounds.ratio(name, "stock"))]


def serving():
    yield ["Ids for each table", "Follower, µs", "Valkey, µs", "Ratio", "Echo, µs", "p99 latency: follower, Valkey"]
    for batch in (256, 1):
        rounds = load("serving", f"batch{batch}")
        latencies = ", ".join(f"{whole(rounds.median(f'{name} p99'))} µs" for name in ("follower", "Valkey"))
        yield [str(batch), *costs_and_ratio(rounds, "follower", "Valkey"), whole(rounds.median("echo")), latencies]


def failover():
    rounds = load("failover", "pauses")
    events = {"kill": "`kill -9`", "freeze": "Freeze", "cut": "Cut link", "restart": "SIGTERM"}
    events |= {"join": "Join", "drain": "Drain"}
    yield ["Longest call", *events.values()]
    yield ["Median, s", *(short(rounds.median(name)) for name in events)]
    yield ["Worst, s", *(short(rounds.most(name)) for name in events)]


def with_floor(rounds, name, ours):
    if name not in ("echo", "rows"):
        return ""
    return f"{whole(rounds.median('floor'))} ({rounds.ratio(ours, 'floor'):.2f})"


def graph():
    yield ["Workload", "A step is", "Stock, µs", "paramd, µs", "Times cheaper", "Floor, µs (paramd over it)"]
    for name, label in {
        "counter": "A worker adds to one scalar",
        "dense": "A worker trains one 4 MiB variable with Adam",
        "many": "The same with 100 variables of 4 KiB",
        "sparse": "A worker trains 4,096 rows of a 1M x 64 table with Adagrad",
        "echo": "One `RunGraph`: a scalar in and out",
        "chain": "One of 1,000 dependent additions",
        "rows": "One that updates 4,096 rows and reads 4,096 others",
        "bulk": "One with 4 MiB in and out",
    }.items():
        rounds = load("graph", name)
        yield [f"`{name}`", label, *costs_and_ratio(rounds, "stock", "paramd"), with_floor(rounds, name, "paramd")]
    label = "Keras trains that table under `ParameterServerStrategy`"
    yield ["`strategy`", label, *costs_and_ratio(load("strategy", "adagrad"), "stock", "paramd"), ""]


def memory():
    rounds = load("graph", "counter")
    yield ["Resident memory", "Stock", "paramd"]
    yield ["During `counter`", *(f"{whole(rounds.median(f'{name} MB'))} MB" for name in ("stock", "paramd"))]


def native():
    yield ["Workload", "gRPC, µs", "Stock, µs", "Star, µs", "Times cheaper", "Floor, µs (Star over it)"]
    for name in ("echo", "counter", "chain", "many", "sparse", "rows", "dense", "bulk"):
        rounds = load("native", name)
        on_grpc = whole(rounds.median("gRPC"))
        yield [f"`{name}`", on_grpc, *costs_and_ratio(rounds, "stock", "Star"), with_floor(rounds, name, "Star")]


def allreduce():
    names = ["stock step", "paramd step, Star", "stock chained", "paramd chained", "Gloo"]
    yield ["Wall time, µs", "Stock, step", "paramd, step", "Stock, chained", "paramd, chained", "Gloo"]
    for label, size in {"4 KiB": 4 << 10, "16 MiB": 16 << 20}.items():
        yield [label, *(whole(load("allreduce", str(size)).median(name)) for name in names)]


def checkpoint():
    columns = ["save s", "save+sync s", "restore s"]
    yield ["Task", "Save, s", "Save and sync, s", "Restore, s", "Extra memory, MB"]
    for name, label in {"stock": "Stock", "paramd": "paramd"}.items():
        rounds = load("checkpoint", f"sparse-{name}")
        yield [label, *(short(rounds.median(column)) for column in columns), whole(rounds.median("extra MB"))]


TABLES = [headline, tables, torch, keras, serving, failover, graph, memory, native, allreduce, checkpoint]


def markdown(rows):
    heading, *body = rows
    lines = [f"| {' | '.join(row)} |\n" for row in (heading, *body)]
    return lines[0] + "|---" * len(heading) + "|\n" + "".join(lines[1:])


# ---- The chart ----


def cpu_panel(title, subtitle, rounds, ours, others):
    bars = {label: rounds.median(name) / 1000 for name, label in others.items()}
    return chart.Panel(title, subtitle, "ms", {"paramd": rounds.median(ours) / 1000}, bars)


def failover_panel():
    rounds, labels = load("failover", "pauses"), {"restart": "Stopped", "kill": "Killed", "cut": "Cut off"}
    bars = {label: rounds.median(name) for name, label in labels.items()}
    return chart.Panel("Losing one of three servers", "The longest call, of which none fails", "s", bars)


# fmt: off
PANELS = [
    lambda: cpu_panel("A PyTorch step with 26 embedding tables", "CPU of trainer and daemon, batch 2,048",
                      load("torch", "train2048"), "paramd", {"local": "Local PyTorch"}),
    lambda: cpu_panel("Pulling and pushing those tables", "CPU of client and server, 2,048 ids each",
                      load("tables", "many"), "paramd", {"floor": "Bare C server"}),
    lambda: cpu_panel("A whole Keras step with 26 tables", "CPU of all tasks, with paramd's layers, batch 256",
                      load("keras", "step"), "layers", {"stock": "Stock TensorFlow", "no tables": "No tables at all"}),
    lambda: cpu_panel("The ps of an unchanged Keras job", "CPU of the ps for a step, 1M x 64 embedding",
                      load("strategy", "adagrad"), "paramd", {"stock": "Stock TensorFlow"}),
    lambda: cpu_panel("Serving from 26 tables", "CPU of client and server, 256 ids each",
                      load("serving", "batch256"), "follower", {"Valkey": "Valkey", "echo": "Bare TCP echo"}),
    failover_panel,
]
# fmt: on


def with_results(makers):
    """Yields each of these functions with what it makes, and reports those whose benchmark has not been run."""
    for make in makers:
        try:
            yield make, make()
        except FileNotFoundError as error:
            print(f"There is no {os.path.relpath(error.filename)}, so what needs it is left out.")


def publish_tables(texts):
    def replace(match):
        return f"<!-- figures: {match[1]} -->\n{texts[match[1]]}<!-- end -->" if match[1] in texts else match[0]

    for page in PAGES:
        page.write_text(re.sub(r"<!-- figures: (\w+) -->.*?<!-- end -->", replace, page.read_text(), flags=re.DOTALL))


def report(publishes):
    makers = {lambda table=table: markdown(table()): table.__name__ for table in TABLES}
    texts = {makers[make]: text for make, text in with_results(makers)}
    for name, text in texts.items():
        print(f"\nfigures: {name}\n{text}")
    panels = [panel for _, panel in with_results(PANELS)]
    picture = chart.draw(panels, "Shorter is better. Clients and servers share one machine, over loopback.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "cost.svg").write_text(picture)
    if publishes:
        publish_tables(texts)
        if len(panels) == len(PANELS):
            (ROOT / "docs/cost.svg").write_text(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--publish", action="store_true")
    report(parser.parse_args().publish)
