"""The status page in headless Chromium, while the daemon works."""

import re

import tensorflow as tf

from harness.browser import Browser
from harness.observed import Observed, repeating
from harness.tasks import sample_until, wait_for

NAMES = ["<script>", "<img src=x onerror=alert(1)>", "</td><script>alert(2)</script>"]


def click_heading(browser, section, title):
    browser.evaluate(
        f"[...document.querySelectorAll('#{section} th button')].find(b => b.textContent == '{title}').click()"
    )


def shows_a_healthy_load(legends):
    calls, errors, median, p99, received, _, allocated, resident = legends
    figures = calls, median, p99, received, allocated, resident
    return errors == "0/s" and all(re.match(r"[1-9]", text) for text in figures)


def test_the_page_under_load():
    with Observed.alone() as ps, Browser() as browser:
        for name, rows in zip(NAMES, (1024, 4096, 16), strict=True):
            ps.add_variable(name, [rows, 64])
        hot, cold = ps.register_sparse_step(NAMES[0], 1000, 64), ps.register_sparse_step(NAMES[2], 4, 64)
        graph = ps.worker.graph()
        graph.add("Identity", graph.receive("<b>key\u202e", name="stuck"), T=tf.float32)
        stuck = ps.worker.start_run(ps.worker.register(graph))

        with repeating(lambda: ps.worker.run(hot), lambda: ps.worker.run(cold), pause=0.01):
            browser.call("Page.navigate", url=f"http://{ps.http}/")
            browser.wait_for("document.querySelector('#calls-chart .curve')?.getAttribute('d').includes('L')")
            by_traffic = [NAMES[0], NAMES[2], NAMES[1]]
            sample_until(lambda: [row[0] for row in browser.rows("resources")], lambda names: names == by_traffic)
            legends = "[...document.querySelectorAll('.charts .legend b')].map(b => b.textContent)"
            sample_until(lambda: browser.evaluate(legends), shows_a_healthy_load)
        assert ";<b>key\\u202e;" in wait_for(lambda: browser.rows("waits"), "the wait to show")[0][2]
        assert hot in [row[0] for row in browser.rows("graphs")]

        click_heading(browser, "resources", "Size")
        assert [(row[0], row[4]) for row in browser.rows("resources")[:2]] == [
            (NAMES[1], "1 MiB"),
            (NAMES[0], "256 KiB"),
        ]
        browser.evaluate("document.getElementById('filter').focus()")
        browser.call("Input.insertText", text="IMG")
        assert [row[0] for row in browser.rows("resources")] == [NAMES[1]]
        browser.evaluate("document.querySelector('#methods tbody tr').click()")
        assert browser.evaluate("document.querySelector('.scope').textContent") == "WorkerService/RunGraph"

        assert browser.evaluate("document.querySelectorAll('main script, main img, td *').length") == 0
        assert not browser.reported("Page.javascriptDialogOpening") + browser.reported("Runtime.exceptionThrown")
        assert not browser.reported("Log.entryAdded")
        urls = {event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")}
        assert len(urls) >= 5 and all(url.startswith((f"http://{ps.http}/", "data:")) for url in urls)

        browser.resize(390, 800)
        assert browser.evaluate("document.documentElement.scrollWidth") == 390
        stuck.cancel()
        wait_for(lambda: not browser.rows("waits"), "the wait to go")
        ps.stop()
        browser.wait_for("document.getElementById('state').textContent == 'No answer'")
