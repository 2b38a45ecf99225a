// The list of tables: the troubled ones first, and only those that the search matches.

import { trend } from "./chart.js";
import { h, notes } from "./dom.js";
import { count, deadLetters, keyOf, nameOf, oldest, size, waiting } from "./format.js";
import { conditions, timing } from "./lane.js";
import { address, amendAddress, link, state } from "./state.js";

const LEVELS = ["error", "warning", "ok"];
const FIGURES = ["Waiting", "Buffer", "Oldest", "Delivered", "Dead letters"];

export function tableList() {
  const { find = "" } = address();
  const { tables } = state.status;
  const lanes = tables.filter((lane) => wordsOf(lane).includes(find.trim().toLowerCase())).sort(byUrgency);
  const heading = h("tr", h("th", "Table"), h("th", "State"), h("th.trend", "Trend"), FIGURES.map((name) => h("th.n", name)));
  return h("section.card",
    h("div.bar",
      h("h2", "Tables"),
      h("input.end", {
        type: "search", "aria-label": "Search tables", placeholder: "Search name, state or error",
        value: find, oninput: (event) => amendAddress({ find: event.target.value }),
      })),
    lanes.length > 0 && h("table", { id: "lanes" }, h("thead", heading), lanes.map(laneRows)),
    !lanes.length && h("p.muted", { role: "status" }, tables.length ? "No table matches." : "No table has taken rows yet."));
}

// The verdict at the top calls a table in backoff "failing", so that word finds it too.
const wordsOf = (lane) =>
  [nameOf(lane), lane.condition, lane.state, lane.state === "backoff" ? "failing" : "", lane.last_error, lane.loss]
    .join(" ").toLowerCase();

// In an outage every table fails, so those that have something more to tell go first.
const byUrgency = (a, b) =>
  LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level) ||
  !a.loss - !b.loss ||
  !ownNotes(a).length - !ownNotes(b).length ||
  !a.dead_letters - !b.dead_letters;

// Without a server's error and remedy, which stand once, with the server.
function ownNotes(lane) {
  const outage = lane.scope === "server" && lane.state === "backoff" && state.status.servers.some((server) => server.error);
  return lane.notes.filter((note) => !(outage && ["error", "remedy"].includes(note.label)));
}

function laneRows(lane) {
  const href = link({ tenant: lane.tenant, table: lane.table });
  const letters = deadLetters([lane]);
  const figures = [
    waiting([lane]),
    lane.backlog_rows ? size(lane.backlog_bytes) : "–",
    oldest([lane]),
    count(lane.delivered_total),
    letters === "0" ? letters : h("a.letters", { href, title: `Read the dead letters of ${nameOf(lane)}` }, letters),
  ];
  return h("tbody", { key: keyOf(lane) },
    h("tr.figures",
      h("td", h("a.name", { href: lane.tenant ? href : null }, nameOf(lane))), // a damaged stream may name no table
      h("td", conditions(lane)),
      h("td.trend", { class: lane.level }, trend(lane)),
      // On a narrow screen the label is shown in place of the heading.
      figures.map((figure, index) => h("td.n", { "data-label": FIGURES[index] }, figure))),
    h("tr", h("td", { colspan: 8 }, timing(lane), notes(ownNotes(lane), lane.level))));
}
