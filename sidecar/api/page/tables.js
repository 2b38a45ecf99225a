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
  const rank = (lane) => 2 * LEVELS.indexOf(lane.level) + !lane.dead_letters;
  const lanes = status.tables
    .filter((lane) => `${nameOf(lane)} ${lane.condition}`.toLowerCase().includes(wanted))
    .sort((a, b) => rank(a) - rank(b));
  const outage = status.servers.some((server) => server.error);
  arrange($("lanes"), [$("lanes").tHead, ...lanes.map((lane) => drawLane(lane, outage))]);
  $("lanes").hidden = !lanes.length;
  write($("no-lanes"), lanes.length ? "" : status.tables.length ? "No table matches." : "No table has taken rows yet.");
}

$("search").oninput = () => drawTables(latest);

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

function drawLane(lane, outage) {
  if (!drawn.has(keyOf(lane))) drawn.set(keyOf(lane), newLane(lane));
  const parts = drawn.get(keyOf(lane));
  const waiting = lane.backlog_rows;
  write(parts.backlog, lane.stuck === "unavailable" ? "?" : count(waiting));
  write(parts.size, waiting ? size(lane.backlog_bytes) : "–");
  write(parts.oldest, waiting ? age(lane.oldest_seconds) : "–");
  write(parts.delivered, count(lane.delivered_total));
  write(parts.dead, deadLetters([lane]));
  parts.dead.className = parts.dead.textContent === "0" ? "link none" : "link";
  writePill(parts.state, lane.level, lane.condition);
  // A server's error and remedy stand once, with the server.
  const repeated = outage && lane.scope === "server" && lane.state === "backoff" ? ["error", "remedy"] : [];
  writeNotes(parts.notes, lane.notes.filter((note) => !repeated.includes(note.label)), lane.level);
  parts.trend.className = `trend ${lane.level}`;
  drawTrend(parts.trend, lane);
  return parts.body;
}
