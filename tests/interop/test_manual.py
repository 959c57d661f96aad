"""Runs the manual's commands and examples as they are written, each page on a network of its own."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from harness.etcd import etcd_program
from harness.tasks import BUILD, ROOT, SANITIZED, environment

v1 = tf.compat.v1
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# A piece of a block that cannot run here, and the file that runs it.
ELSEWHERE = {
    "make demo": ".ci/run",
    "make deb": "tests/interop/test_install.py",
    "ParameterServerStrategy(": "tests/slow/test_keras_sweep.py",
    "resynchronise(&round)": "examples/data_parallel.c",
    "python train.py": "tests/slow/test_keras_sweep.py",
}


def second_daemon(flags=""):
    return f"""
        {BUILD}/bin/paramd --listen 127.0.0.3:2222 {flags} >second.log 2>&1 &
        trap "stop-paramd; kill $!; wait" EXIT
        """


# What a page takes for granted.
DAEMON = "paramd --listen 0.0.0.0:2222"
BEFORE = {
    "collectives.md": second_daemon(
        "--worker_hosts a:2222,b:2222 --job worker --task 1 --collective-leader /job:worker/replica:0/task:0"
    )
    + "export PARAMD_LISTEN=a:2222",
    "observing.md": second_daemon(),
    "durability.md": """
        mount -t tmpfs none /var/lib
        for folder in old old-0 old-1; do paramd --state-dir $folder; paramctl snapshot; done
        mv old/snapshot-00000001 old/snapshot-00000041
        paramd --state-dir /var/lib/paramd/ps-0
        paramctl run model/graph.pbtxt --target-node init""",
    "replication.md": f"""
        mount -t tmpfs none /var/lib
        etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 >etcd.log 2>&1 &
        etcd=$!
        {BUILD}/bin/paramd --listen 127.0.0.3:2223 --etcd 127.0.0.1:2379 >second.log 2>&1 &
        trap "stop-paramd; kill $! $etcd; wait" EXIT
        """,
    "s3.md": "export AWS_ENDPOINT_URL=http://127.0.0.1:9",
    "start-operators.md": "mount -t tmpfs none /var/lib; mount -t tmpfs none /srv; mkdir /srv/models",
    "libparamd.md": DAEMON,
    "tools.md": DAEMON,
}

PRELUDE = """
set -e
ip link set lo up
printf '127.0.0.1 localhost ps0 worker0 etcd0 etcd1 etcd2\\n127.0.0.2 a\\n127.0.0.3 b ps1\\n' >hosts
mount --bind hosts /etc/hosts
trap 'stop-paramd' EXIT
"""

# A page shows the daemon in the foreground. Here it goes to the background, in place of the one before.
START = """#!/bin/sh
stop-paramd
: >paramd.log
{paramd} "$@" >>paramd.log 2>&1 &
echo $! >paramd.pid
until grep -q 'listening on' paramd.log; do
  kill -0 $! 2>/dev/null || {{ cat paramd.log; exit 1; }}
  sleep 0.02
done
"""
STOP = """#!/bin/sh
[ -f paramd.pid ] || exit 0
process=$(cat paramd.pid) && rm paramd.pid && kill "$process"
while grep -qs '^State:.[^Z]' "/proc/$process/status"; do sleep 0.02; done
"""


def blocks_of(page):
    blocks = re.findall(r"^```(sh|python|c|ini)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    # The Python blocks of a page on the package are one program, which the package's own tests run.
    if "import paramd\n" in PAGES[page]:
        blocks = [(language, text) for language, text in blocks if language != "python"]
    return [(language, text) for language, text in blocks if not any(piece in text for piece in ELSEWHERE)]


def write_graphs(folder):
    with tf.Graph().as_default() as small:
        tf.square(v1.placeholder(tf.float32, name="x"), "y")
        tf.no_op("train")
    with tf.Graph().as_default() as model, tf.device("/job:ps"):
        table = v1.get_variable("dense/kernel", [1_000_000], initializer=v1.zeros_initializer(), use_resource=True)
        loss = tf.reduce_sum(tf.gather(table, v1.placeholder(tf.int64, [None], "ids")), name="loss")
        v1.train.GradientDescentOptimizer(v1.placeholder(tf.float32, [], "rate")).minimize(loss, name="train")
        v1.global_variables_initializer()
    tf.io.write_graph(small, str(folder), "graph.pbtxt")
    tf.io.write_graph(small, str(folder), "graph.pb", as_text=False)
    tf.io.write_graph(model, str(folder / "model"), "graph.pbtxt")
    np.save(folder / "batch.npy", np.ones(3, np.float32))


def lay_out_programs(folder):
    programs = folder / "build/bin"
    programs.mkdir(parents=True)
    for name in ("lib", "include"):
        (folder / "build" / name).symlink_to(BUILD / name)
    for path in (BUILD / "bin").iterdir():
        if path.name != "paramd":
            (programs / path.name).symlink_to(path)
    (programs / "etcd").symlink_to(etcd_program())
    scripts = {"paramd": START.format(paramd=BUILD / "bin/paramd"), "stop-paramd": STOP}
    if SANITIZED:
        scripts["cc"] = '#!/bin/sh\nexec gcc -fsanitize=address,undefined "$@"\n'
    for name, text in scripts.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    return programs


def command_for(language, text, folder, number):
    if language == "sh":
        return text
    path = folder / ("train.c" if "pd_sharded_table_push" in text else f"example{number}.{language}")
    path.write_text(text)
    if '#include "server/' in text:  # a part of the daemon, and not a program
        return f"cc -std=c11 -D_GNU_SOURCE -Wall -Werror -fsyntax-only -I{ROOT} -isystem {ROOT}/build/generated {path}"
    return {
        "c": f"cc {path} -Ibuild/include -Lbuild/lib -lparamd -o example; LD_LIBRARY_PATH=build/lib ./example",
        "ini": f"{BUILD}/bin/paramd --config {path} --check-config",
        "python": f"{sys.executable} -B {path}",
    }[language]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_page(page, tmp_path):
    subprocess.run([ROOT / "deploy/install-packages", "manual-tests"], check=True)
    write_graphs(tmp_path)
    search_path = f"{lay_out_programs(tmp_path)}:{os.environ['PATH']}"
    commands = [command_for(*block, tmp_path, number) for number, block in enumerate(blocks_of(page))]
    script = "\n".join([PRELUDE, BEFORE.get(page, ""), *commands])
    done = subprocess.run(
        ["unshare", "--map-root-user", "--net", "--mount", "bash", "-xc", script],
        cwd=tmp_path,
        env=environment(PATH=search_path),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]


def anchors_of(path):
    """What GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {link}#{anchor}"
    assert {name for name in PAGES if f"docs/{name}" not in PAGES["README.md"]} == {"README.md"}


def test_examples_that_cannot_run_here_run_elsewhere():
    assert all(
        (ROOT / path).exists() and any(piece in text for text in PAGES.values()) for piece, path in ELSEWHERE.items()
    )
    other_tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py") if path.name != "test_manual.py")
    pages_on_the_package = [name for name, text in PAGES.items() if "import paramd\n" in text]
    assert [name for name in pages_on_the_package if not re.search(rf'["/]{name}"', other_tests)] == []
