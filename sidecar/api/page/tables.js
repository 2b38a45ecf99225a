// The list of tables: the troubled ones first, and only those that the search matches.

import { drawTrend } from "./chart.js";
import { $, arrange, button, element, write, writeNotes, writePill } from "./dom.js";
import { age, count, deadLetters, keyOf, nameOf, size } from "./format.js";
import { addressOf, openPanel } from "./panel.js";

const LEVELS = ["error", "warning", "ok"];

const drawn = new Map(); // the parts of each table's rows, by its key
let latest = { tables: [], servers: [] };

export function drawTables(status) {
  latest = status;
  const wanted = $("search").value.trim().toLowerCase();
  const lanes = status.tables.filter((lane) => wordsOf(lane).includes(wanted)).sort(byUrgency);
  arrange($("lanes"), [$("lanes").tHead, ...lanes.map(drawLane)]);
  $("lanes").hidden = !lanes.length;
  write($("no-lanes"), lanes.length ? "" : status.tables.length ? "No table matches." : "No table has taken rows yet.");
}

$("search").oninput = () => drawTables(latest);

// The verdict at the top calls a table in backoff "failing", so that word finds it too.
const wordsOf = (lane) =>
  [nameOf(lane), lane.condition, lane.condition === "backoff" ? "failing" : "", lane.last_error, lane.loss]
    .join(" ").toLowerCase();

// In an outage every table fails, so those that have something more to tell go first.
const byUrgency = (a, b) =>
  LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level) ||
  !a.loss - !b.loss ||
  !ownNotes(a).length - !ownNotes(b).length ||
  !a.dead_letters - !b.dead_letters;

// Without a server's error and remedy, which stand once, with the server.
function ownNotes(lane) {
  const outage = lane.scope === "server" && lane.state === "backoff" && latest.servers.some((server) => server.error);
  return lane.notes.filter((note) => !(outage && ["error", "remedy"].includes(note.label)));
}

function newLane(lane) {
  const open = (event) => {
    event.preventDefault();
    openPanel(lane, event.currentTarget);
  };
  const figure = (label, ...children) => {
    const cell = element("td", "n", ...children);
    cell.dataset.label = label; // shown in place of the heading on a narrow screen
    return cell;
  };
  const link = Object.assign(element("a", "name", nameOf(lane)), { href: addressOf(lane), onclick: open });
  const parts = {
    state: element("span", ""), trend: element("td", "trend"), notes: element("dl", ""),
    backlog: figure("Backlog"), size: figure("Size"), oldest: figure("Oldest"), delivered: figure("Delivered"),
    dead: Object.assign(button("", "", open), { title: `Read the dead letters of ${nameOf(lane)}` }),
  };
  parts.body = element("tbody", "",
    element("tr", "figures",
      element("td", "", link), element("td", "", parts.state), parts.trend,
      parts.backlog, parts.size, parts.oldest, parts.delivered, figure("Dead letters", parts.dead)),
    element("tr", "", Object.assign(element("td", "", parts.notes), { colSpan: 8 })));
  return parts;
}

function drawLane(lane) {
  if (!drawn.has(keyOf(lane))) drawn.set(keyOf(lane), newLane(lane));
  const parts = drawn.get(keyOf(lane));
  const waiting = lane.backlog_rows;
  write(parts.backlog, lane.stuck === "unavailable" ? "?" : count(waiting));
  write(parts.size, waiting ? size(lane.backlog_bytes) : "–");
  write(parts.oldest, waiting ? age(lane.oldest_seconds) : "–");
  write(parts.delivered, count(lane.delivered_total));
  write(parts.dead, deadLetters([lane]));
  const none = parts.dead.textContent === "0";
  Object.assign(parts.dead, { className: none ? "link none" : "link", tabIndex: none ? -1 : 0 });
  writePill(parts.state, lane.level, lane.condition);
  writeNotes(parts.notes, ownNotes(lane), lane.level);
  parts.trend.className = `trend ${lane.level}`;
  drawTrend(parts.trend, lane);
  return parts.body;
}
