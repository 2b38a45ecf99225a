// Text reaches the page only as text nodes, and the page's policy forbids setting HTML from a string.

const POLL_MS = 1000;
const MAX_SAMPLES = 900;
const MAX_SHOWN_CHARACTERS = 20000;

const $ = (id) => document.getElementById(id);
const samples = []; // { at, total, rows: Map of lane to rows waiting }
const drawn = new Map(); // lane to its part of the table
let opened = null; // the dead letters on show: { tenant, table, next }

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const button = (label, className, onclick) => Object.assign(element("button", className, label), { onclick });
const count = (n) => n.toLocaleString("en");
const rows = (n) => (n === 1 ? "1 row" : `${count(n)} rows`);
const keyOf = (lane) => `${lane.tenant}/${lane.table}`;
const nameOf = (lane) => (lane.tenant === "default" ? lane.table : `${lane.tenant}: ${lane.table}`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function age(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, n]) => seconds >= 2 * n) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}

async function ask(method, route, query = {}) {
  const token = sessionStorage.getItem("token");
  // A header's characters are its bytes.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  let reply, body;
  try {
    const signal = AbortSignal.timeout(route === "status" ? 10000 : 120000);
    reply = await fetch(`v1/ops/${route}?${new URLSearchParams(query)}`, { method, headers, signal });
    body = await reply.json();
  } catch {
    throw new Error("The sidecar is not answering");
  }
  if (!reply.ok) throw Object.assign(new Error(body.error), { status: reply.status });
  return body;
}

// Charts

function chart(valueOf) {
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const start = samples[0].at;
  const span = samples.at(-1).at - start || 1;
  const peak = Math.max(1, ...samples.map(valueOf));
  const points = samples
    .map((s) => `${((100 * (s.at - start)) / span).toFixed(2)},${(100 - (100 * valueOf(s)) / peak).toFixed(1)}`)
    .join(" ");
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  svg.append(
    shape("polygon", { class: "area", points: `0,100 ${points} ${samples.length > 1 ? 100 : 0},100` }),
    shape("polyline", { class: "line", points }),
  );
  return svg;
}

// Tables

// Leaves text that has not changed alone, so that it can be selected and copied while the page refreshes.
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function newLane(lane) {
  const figure = () => element("td", "n");
  const parts = {
    state: element("span", "pill"), trend: element("td", ""),
    backlog: figure(), size: figure(), oldest: figure(), delivered: figure(),
    dead: button("", "link", () => openLetters(lane)), none: element("span", "muted", "0"),
    error: element("p", "error"), remedy: element("p", "remedy"), replay: element("p", "replay"),
  };
  parts.dead.title = `Read the dead letters of ${nameOf(lane)}`;
  parts.notes = element("tr", "notes",
    Object.assign(element("td", "", parts.error, parts.remedy, parts.replay), { colSpan: 8 }));
  parts.body = element("tbody", "",
    element("tr", "",
      element("td", "name", nameOf(lane)), element("td", "", parts.state), parts.trend,
      parts.backlog, parts.size, parts.oldest, parts.delivered, element("td", "n", parts.dead, parts.none)),
    parts.notes);
  return parts;
}

function drawLane(lane, parts) {
  const { replay, backlog_rows: waiting } = lane;
  const texts = {
    state: lane.stuck ?? lane.state, backlog: lane.stuck === "unavailable" ? "?" : count(waiting),
    delivered: count(lane.delivered_total), dead: count(lane.dead_letters),
    size: waiting ? size(lane.backlog_bytes) : "–", oldest: waiting ? age(lane.oldest_seconds) : "–",
    error: [...new Set([lane.last_error, lane.loss])].filter(Boolean).join("; "),
    remedy: lane.remedy ? `Remedy: ${lane.remedy}` : "",
    replay: replay ? `Replaying: ${count(replay.done)} of ${rows(replay.total)}. ${replay.error ?? ""}` : "",
  };
  for (const [name, text] of Object.entries(texts)) {
    write(parts[name], text);
    parts[name].hidden = !text;
  }
  parts.body.className = lane.state;
  parts.dead.hidden = !lane.dead_letters;
  parts.none.hidden = !parts.dead.hidden;
  parts.notes.hidden = !(texts.error || texts.remedy || texts.replay);
  parts.trend.replaceChildren(chart((sample) => sample.rows.get(keyOf(lane)) ?? 0));
}

function draw(lanes) {
  const sum = (field) => lanes.reduce((total, lane) => total + lane[field], 0);
  const waiting = new Map(lanes.filter((lane) => lane.backlog_rows).map((lane) => [keyOf(lane), lane.backlog_rows]));
  samples.push({ at: Date.now(), total: sum("backlog_rows"), rows: waiting });
  if (samples.length > MAX_SAMPLES) samples.shift();

  if (lanes.map(keyOf).join("\n") !== [...drawn.keys()].join("\n")) {
    drawn.clear();
    for (const lane of lanes) drawn.set(keyOf(lane), newLane(lane));
    $("lanes").replaceChildren($("lanes").tHead, ...[...drawn.values()].map((parts) => parts.body));
  }
  for (const lane of lanes) drawLane(lane, drawn.get(keyOf(lane)));
  $("lanes").hidden = !lanes.length;
  $("no-lanes").hidden = lanes.length > 0;

  write($("total-backlog"), count(sum("backlog_rows")));
  write($("total-oldest"), waiting.size ? age(Math.max(...lanes.map((lane) => lane.oldest_seconds))) : "–");
  write($("total-delivered"), count(sum("delivered_total")));
  write($("total-dead"), count(sum("dead_letters")));
  write($("peak"), `peak ${rows(Math.max(...samples.map((sample) => sample.total)))}`);
  write($("chart-start"), `${age((Date.now() - samples[0].at) / 1000)} ago`);
  write($("updated"), `Updated ${new Date().toLocaleTimeString()}`);
  $("chart").replaceChildren(chart((sample) => sample.total));

  const failing = lanes.filter((lane) => lane.state === "backoff" || lane.state === "parked").length;
  const paused = lanes.filter((lane) => lane.state === "paused").length;
  if (failing) health("backoff", `${failing} of ${lanes.length} failing`);
  else if (lanes.some((lane) => lane.loss)) health("lost", "rows were lost");
  else health(paused ? "paused" : "ok", paused ? `${paused} of ${lanes.length} paused` : "healthy");
}

function health(tone, text) {
  $("health").className = `pill ${tone}`;
  write($("health"), text);
}

// Dead letters

function openLetters({ tenant, table }) {
  opened = { tenant, table, next: "" };
  write($("dlq-title"), `Dead letters of ${nameOf(opened)}`);
  write($("dlq-note"), "");
  $("letters").replaceChildren();
  $("dlq").hidden = false;
  loadLetters().then(() => $("dlq").scrollIntoView({ block: "nearest" }));
}

async function loadLetters() {
  const mine = opened;
  $("more").hidden = true;
  try {
    const page = await ask("GET", "dlq", { ...mine, limit: 25 });
    if (mine !== opened) return;
    mine.next = page.next;
    $("letters").append(...page.dead_letters.map(drawLetter));
    write($("dlq-note"), page.warning ?? ($("letters").firstChild ? "" : "There are none."));
  } catch (error) {
    write($("dlq-note"), error.message);
  }
  $("more").hidden = !opened?.next;
}

function drawLetter(letter) {
  const whole = letter.header + letter.payload;
  const rest = whole.length > MAX_SHOWN_CHARACTERS ? "… (`sidecar dlq export` gives all of it)" : "";
  const facts = [letter.id, `${rows(letter.rows)} of ${letter.format}`, `taken in by ${letter.sidecar}`];
  const details = element("details", "",
    element("summary", "",
      element("span", "muted", new Date(letter.failed_at).toLocaleString()),
      element("span", "pill paused", letter.reason),
      element("span", "why", letter.error)),
    element("pre", "", whole.slice(0, MAX_SHOWN_CHARACTERS) + rest),
    element("div", "bar",
      element("span", "muted", facts.join(" · ")),
      button("Replay", "", (event) => replay(event.target, { id: letter.id }, [details]))));
  return details;
}

async function replay(pressed, filter, shown) {
  pressed.disabled = true;
  try {
    const reply = await ask("POST", "dlq/replay", { tenant: opened.tenant, table: opened.table, ...filter });
    for (const letter of shown) letter.remove();
    const queued = `Replaying ${rows(reply.queued)}. Any that is still bad becomes a dead letter again.`;
    write($("dlq-note"), `${queued} ${reply.warning ?? ""}`);
  } catch (error) {
    write($("dlq-note"), error.message);
  }
  pressed.disabled = false;
}

$("more").onclick = loadLetters;
$("close").onclick = () => ($("dlq").hidden = true);
$("replay-all").onclick = (event) => {
  if (!confirm(`Replay every dead letter of ${nameOf(opened)}?`)) return;
  $("more").hidden = true;
  replay(event.target, {}, [...$("letters").children]);
};

// The loop

function login() {
  const refused = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  write($("login-note"), refused ? "That token was refused." : "Enter server.ops_token. It is kept in this tab only.");
  health("", "locked");
  document.querySelector("main").hidden = $("problem").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("token").value = "";
  $("login").hidden = true;
  poll();
};

async function poll(recount = true) {
  const main = document.querySelector("main");
  try {
    // Only the first look may wake ClickHouse, so that a page left open lets it sleep.
    draw((await ask("GET", "status", { recount })).tables);
    main.hidden = false;
    main.className = "";
    $("problem").hidden = true;
  } catch (error) {
    if (error.status === 401) return login();
    health("backoff", error.status === 503 ? "NATS is away" : error.status ? "refused" : "sidecar is away");
    write($("problem"), `${error.message}.${main.hidden ? "" : " The figures below are the last that were seen."}`);
    $("problem").hidden = false;
    main.className = "stale";
  }
  setTimeout(poll, POLL_MS, false);
}

poll();
