// Asks for the daemon's report each second. Rates are the differences between two reports.
import { Chart, HISTORY_SECONDS, Table, add, fill, paint, setText, showLegend } from "./widgets.js";

const POLL_MS = 1000, PATIENCE_MS = 5000, ROWS = 200, LONG_WAIT_SECONDS = 10;
// A busy daemon always has waits younger than this, and listing them would make the page jump.
const BRIEF_WAIT_SECONDS = 1;
const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

// ---- Numbers for people ----

const short = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(value < 1 ? 2 : 3)));

function scaled(value, base, units) {
  let power = 0;
  for (; value >= base && power < units.length - 1; power++) value /= base;
  return short(value) + units[power];
}

const count = (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]);
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
const perSecond = (format) => (value) => format(value) + "/s";

function duration(seconds) {
  if (!seconds) return "0 s";
  if (seconds < 60) return scaled(seconds * 1e6, 1000, [" µs", " ms", " s"]);
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(Math.floor);
  return days ? `${days}d ${hours}h` : hours ? `${hours}h ${minutes}m` : `${minutes}m ${Math.floor(seconds % 60)}s`;
}

// ---- Rates ----

// Interpolates within the bucket, as Prometheus does. Null if there were no calls.
function quantile(buckets, bounds, fraction) {
  let rank = fraction * sum(buckets);
  if (!rank) return null;
  for (const [i, upper] of bounds.entries()) {
    const lower = bounds[i - 1] ?? 0;
    if (buckets[i] >= rank) return lower + ((upper - lower) * rank) / buckets[i];
    rank -= buckets[i];
  }
  return bounds.at(-1);
}

const errorsOf = (method) => sum(Object.values(method?.errors ?? {}));

// Each row's earlier self. Rows that the limit had left out have none, and so no rate.
function earlier(before, list, keyOf) {
  const rows = new Map(before?.[list].map((row) => [keyOf(row), row]));
  return (row) => rows.get(keyOf(row));
}

function ratesOf(report, before) {
  const seconds = report.uptime_seconds - before?.uptime_seconds;
  return (now, then, key) => (then ? (now[key] - then[key]) / seconds : null);
}

// What each method did since the report before. The tensors that the daemon asked for count as traffic too.
function activity(report, before) {
  const seconds = report.uptime_seconds - before.uptime_seconds;
  const find = earlier(before, "calls", (row) => row.method);
  const peer = earlier(before, "peers", (row) => row.address);
  const fetched = sum(report.peers.map((row) => Math.max(0, row.received_bytes - (peer(row) ?? row).received_bytes)));
  const fromPeers = { method: "fetched from peers", calls: 0, errors: 0, received: fetched / seconds, sent: 0, latency: [] };
  return report.calls.map((now) => {
    const then = find(now), rate = (key) => (now[key] - (then?.[key] ?? 0)) / seconds;
    return {
      method: now.method,
      calls: rate("calls"),
      errors: (errorsOf(now) - errorsOf(then)) / seconds,
      received: rate("received_bytes"),
      sent: rate("sent_bytes"),
      latency: now.latency.map((calls, i) => calls - (then?.latency[i] ?? 0)),
    };
  }).concat(fromPeers);
}

function combine(methods, bounds) {
  const total = (key) => sum(methods.map((method) => method[key]));
  const buckets = [...bounds, Infinity].map((_, i) => sum(methods.map((method) => method.latency[i] ?? 0)));
  return {
    calls: total("calls"), errors: total("errors"), received: total("received"), sent: total("sent"),
    median: quantile(buckets, bounds, 0.5), p99: quantile(buckets, bounds, 0.99),
  };
}

// ---- The widgets ----

const state = { report: null, before: null, history: [], method: null, paused: false, failure: null };

const line = (label, color, key) => ({ label, color, key });
const charts = [
  new Chart(byId("calls-chart"), [line("calls", "blue", "calls"), line("errors", "red", "errors")], perSecond(count)),
  new Chart(byId("latency-chart"), [line("median", "teal", "median"), line("p99", "amber", "p99")], duration, { least: 1e-5 }),
  new Chart(byId("traffic-chart"), [line("in", "violet", "received"), line("out", "teal", "sent")], perSecond(bytes), { base: 1024 }),
  new Chart(byId("memory-chart"), [line("allocated", "blue", "allocated"), line("resident", "grey", "resident")], bytes, { base: 1024 }),
];

const text = (title, value, kind, more) => ({ title, value, kind, ...more });
const number = (title, value, format = count, more) => ({ title, value, format, kind: "number", ...more });
const bar = (title, value, format, color) => ({ title, value, format, color, kind: "bar" });
const isBad = { tone: () => "bad" };
const shortDevice = (device) => device.replace("/replica:0/", "/").replace(/\/device:CPU:0$/, "");
const shortMethod = (method) => method.replace(/^(tensorflow|grpc)[a-z0-9.]*\./, "");

function chooseMethod({ method }) {
  state.method = state.method === method ? null : method;
  render();
}

const table = (id, columns, options) => [id, new Table(byId(id), columns, options)];
const tables = Object.fromEntries([
  table("waits", [
    number("Age", "age_seconds", duration, { tone: (age) => (age >= LONG_WAIT_SECONDS ? "warn" : "") }),
    text("Kind", "kind"),
    text("Key", "key", "wide"),
    text("Peer", (row) => [shortDevice(row.peer), row.address].filter(Boolean).join(" at "), "name"),
    text("Node", "node", "name"),
    text("Step", "step_id", "name"),
  ], { sortBy: "Age", empty: "Nothing has waited for a second or more." }),
  table("resources", [
    text("Name", "name", "wide"),
    text("Kind", "kind"),
    text("Container", "container"),
    text("Contents", (row) => [row.items === undefined ? "" : `${count(row.items)} ×`, row.dtype, row.shape].filter(Boolean).join(" ")),
    bar("Size", "bytes", bytes, "blue"),
    bar("Traffic", "traffic", perSecond(bytes), "violet"),
    number("Reads", "readRate", perSecond(count)),
    number("Writes", "writeRate", perSecond(count)),
    number("Total traffic", (row) => row.read_bytes + row.written_bytes, bytes),
  ], { sortBy: "Traffic", empty: "None." }),
  table("methods", [
    text("Method", (row) => shortMethod(row.method), "name"),
    number("Calls", "calls", perSecond(count)),
    number("Median", "median", duration),
    number("p99", "p99", duration),
    number("Total", "total"),
    number("Errors", "totalErrors", count, isBad),
  ], { sortBy: "Total", empty: "There have been no calls.", onChoose: chooseMethod }),
  table("graphs", [
    text("Name", "name", "name"),
    text("Kind", "kind"),
    text("Session", "session", "name"),
    number("Nodes", "nodes"),
    number("Runs", "rate", perSecond(count)),
    number("Total", "runs"),
  ], { sortBy: "Total", empty: "None is registered." }),
  table("peers", [
    text("Task", "name", "name"),
    text("Address", "address", "name"),
    text("State", (row) => (row.connected ? "connected" : row.calls_in_flight ? "unreachable" : "not connected"), "",
      { tone: (word) => ({ connected: "good", unreachable: "bad" })[word] }),
    number("Open calls", "calls_in_flight"),
    number("Received", "rate", perSecond(bytes)),
    number("Errors", "errors", count, isBad),
    text("Last error", ({ last_error: e }) => e && `${duration(e.age_seconds)} ago, ${e.code}: ${e.message}`, "prose"),
  ], { sortBy: "Task", empty: "No step has asked another task for a tensor lately." }),
  table("sequences", [
    text("Key", "key", "name"),
    text("Next step", "next_step_id", "name"),
    number("Members", (row) => row.members.length || null),
    number("Running", "running"),
    number("Waiting", "waiting"),
    number("Changes", "changes"),
    text("Last change", "last_change", "prose"),
  ], { sortBy: "Key", empty: "No collective has used one." }),
  table("contexts", [
    text("Id", "id", "name"),
    number("View", "view"),
    number("Tensors", "tensors"),
    number("Idle", "idle_seconds", duration),
  ], { sortBy: "Id", empty: "No TensorFlow 2 client is connected." }),
]);

// ---- Rendering ----

function alertsOf({ waits: [oldest], peers, live, memory, snapshots }) {
  const unreachable = peers.filter((peer) => !peer.connected && peer.calls_in_flight && peer.last_error);
  return [
    ...unreachable.slice(0, 3).map((peer) => `Steps are waiting for ${peer.name} at ${peer.address}, which cannot be reached.`),
    oldest?.age_seconds >= LONG_WAIT_SECONDS && `The oldest wait (${oldest.kind}) has lasted ${duration(oldest.age_seconds)}.`,
    snapshots.failed && `${snapshots.failed} of ${snapshots.failed + snapshots.completed} snapshots have failed; the log says why.`,
    live.held_back && `Memory is short: ${count(live.held_back)} messages are left unread until there is room.`,
    memory.total_bytes > 0.9 * memory.budget_bytes && `${bytes(memory.total_bytes)} of the ${bytes(memory.budget_bytes)} budget are in use.`,
  ].filter(Boolean);
}

function renderHeader({ report, failure, paused }) {
  const [word, tone] = paused ? ["Paused", ""] : failure ? ["No answer", "bad"] : [report?.profiling ? "Profiling" : "Live", "good"];
  setText(byId("state"), word);
  byId("state").className = tone;
  setText(byId("pause"), paused ? "Resume" : "Pause");
  byId("pause").setAttribute("aria-pressed", paused);
  document.querySelector("main").classList.toggle("stale", Boolean(failure));
  const alerts = failure ? [`The daemon gives no report (${failure}). Trying again.`] : report ? alertsOf(report) : [];
  fill(byId("alerts"), alerts, (parent) => add(parent, "p", "alert"), setText);
  if (!report) return;
  setText(document.querySelector("title"), `${report.task} · paramd`);
  setText(byId("task"), report.task);
  setText(byId("about"), `${report.address} · version ${report.version} · up ${duration(report.uptime_seconds)}`);
}

function renderFacts(report, before, rate) {
  const cpu = rate(report, before, "cpu_seconds"), runs = rate(report, before, "runs");
  const facts = [
    ["Runs", runs === null ? "–" : perSecond(count)(runs)],
    [`CPU, ${report.threads} threads`, cpu === null ? "–" : `${Math.round(100 * cpu)}%`],
    [`Memory, of ${bytes(report.memory.budget_bytes)}`, bytes(report.memory.total_bytes)],
    ["Live steps", count(report.live.steps)],
    ["Waiting", count(report.live.waits)],
    ["Sessions", count(report.live.sessions)],
    ["Eager contexts", count(report.live.contexts)],
    ["Graphs", count(report.live.graphs)],
    ...(report.snapshots.newest ? [["Unsaved work", duration(report.snapshots.unsaved_seconds)]] : []),
  ];
  const make = (parent) => {
    const fact = add(parent, "div");
    add(fact, "dt");
    add(fact, "dd");
    return fact;
  };
  fill(byId("facts"), facts, make, (fact, texts) => texts.forEach((value, i) => setText(fact.children[i], value)));
}

function renderCharts({ report, history, method }) {
  const points = history.map(({ methods, ...rest }) => ({
    ...rest,
    ...combine(methods.filter((row) => !method || row.method === method), report.latency_bounds_seconds),
  }));
  for (const chart of charts) chart.show(points);
  for (const scope of document.querySelectorAll(".scope")) setText(scope, method ? shortMethod(method) : "all methods");
}

function renderMemoryKinds(byKind) {
  const colors = { variables: "blue", tables: "teal", embeddings: "violet", queues: "amber", accumulators: "pink", graphs: "green", profile: "red" };
  const kinds = Object.entries(byKind).filter(([, size]) => size).map(([kind, size]) => [kind, colors[kind] ?? "grey", size]);
  fill(document.querySelector("#kinds .stack"), kinds, (parent) => add(parent, "div"), (part, [, color, size]) => {
    paint(part, color);
    part.style.flexGrow = size;
  });
  showLegend(document.querySelector("#kinds .legend"), kinds.map(([kind, color, size]) => [kind, color, bytes(size)]));
}

function renderTables({ report, before, history, method }, rate) {
  const some = (list, total, which) => (list.length < total ? `the ${list.length} ${which} of ${total}` : total || "");
  const { live, latency_bounds_seconds: bounds } = report;
  const waits = report.waits.filter((wait) => wait.age_seconds >= BRIEF_WAIT_SECONDS), brief = live.waits - waits.length;
  const isCut = waits.length === report.waits.length;
  tables.waits.show(waits, isCut ? some(waits, live.waits, "oldest") : `${live.waits}, of which ${brief} for under a second`);

  const resource = earlier(before, "resources", (row) => row.id), filter = byId("filter").value.trim().toLowerCase();
  const resources = report.resources.filter((row) => row.name.toLowerCase().includes(filter)).map((row) => {
    const of = (key) => rate(row, resource(row), key);
    const traffic = resource(row) ? of("read_bytes") + of("written_bytes") : null;
    return { ...row, traffic, readRate: of("reads"), writeRate: of("writes") };
  });
  tables.resources.show(resources, some(report.resources, live.resources, "largest and busiest"));

  const methods = report.calls.filter((row) => row.calls || row.received_bytes).map((row) => ({
    ...combine(history.at(-1)?.methods.filter((each) => each.method === row.method) ?? [], bounds),
    method: row.method, total: row.calls, totalErrors: errorsOf(row), chosen: row.method === method,
  }));
  tables.methods.show(methods, methods.length ? "choose one to chart it" : "");

  const graph = earlier(before, "graphs", (row) => row.id);
  tables.graphs.show(report.graphs.map((row) => ({ ...row, rate: rate(row, graph(row), "runs") })), some(report.graphs, live.graphs, "most run"));
  const peer = earlier(before, "peers", (row) => row.address);
  tables.peers.show(report.peers.map((row) => ({ ...row, rate: rate(row, peer(row), "received_bytes") })), some(report.peers, live.peers, "first"));
  tables.sequences.show(report.sequences, report.sequences.length ? `led by ${report.collective_leader}` : "");
  tables.contexts.show(report.contexts, some(report.contexts, live.contexts, "latest"));
}

function render() {
  renderHeader(state);
  if (!state.report) return;
  const rate = ratesOf(state.report, state.before);
  renderFacts(state.report, state.before, rate);
  renderCharts(state);
  renderMemoryKinds(state.report.memory.by_kind);
  renderTables(state, rate);
}

// ---- Polling ----

function take(report) {
  const isSameProcess = state.report?.incarnation === report.incarnation;
  Object.assign(state, { report, before: isSameProcess ? state.report : null, failure: null });
  const time = report.uptime_seconds;
  state.history = state.history.filter((point) => isSameProcess && time - point.time <= HISTORY_SECONDS);
  if (!state.before) return;
  const methods = activity(report, state.before).filter((row) => row.calls || row.received || row.sent);
  state.history.push({ time, methods, allocated: report.memory.total_bytes, resident: report.memory.resident_bytes });
}

async function poll() {
  try {
    if (state.paused) return;
    const answer = await fetch(`status.json?limit=${ROWS}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!answer.ok) throw new Error((await answer.text()).trim() || answer.statusText);
    const report = await answer.json();
    if (!state.paused) take(report);
  } catch (error) {
    state.failure = error.message;
  } finally {
    setTimeout(poll, POLL_MS);
    render();
  }
}

byId("pause").onclick = () => {
  state.paused = !state.paused;
  render();
};
byId("filter").oninput = render;
poll();
