// The totals, the ClickHouse servers, and the inserts that are not buffered.

import { drawChart } from "./chart.js";
import { $, element, write, writeNotes, writePill } from "./dom.js";
import { age, count, deadLetters, moment, nameOf, sum } from "./format.js";

export function drawOverview({ tables, servers, unprotected }) {
  const waiting = sum(tables, "backlog_rows");
  const unavailable = tables.some((lane) => lane.stuck === "unavailable");
  write($("total-backlog"), count(waiting) + (unavailable ? " + ?" : ""));
  write($("total-oldest"), waiting ? age(Math.max(...tables.map((lane) => lane.oldest_seconds))) : "–");
  write($("total-delivered"), count(sum(tables, "delivered_total")));
  write($("total-dead"), deadLetters(tables));
  write($("total-parked"), count(sum(tables, "parked_rows")));
  $("parked").hidden = !sum(tables, "parked_rows");
  drawChart($("chart"), tables);
  drawServers(servers);
  $("unprotected").hidden = !unprotected.length;
  writeNotes($("unprotected-notes"), unprotected.map((insert) => (
    { label: insert.reason, text: `${nameOf(insert)}, last at ${moment(1000 * insert.last_at)}: ${insert.remedy}` }
  )), "warning");
}

function drawServers(servers) {
  const list = $("servers");
  while (list.children.length > servers.length) list.lastChild.remove();
  while (list.children.length < servers.length) {
    const line = element("div", "bar", element("span", "name"), element("span", ""), element("span", "muted"));
    list.append(element("li", "", line, element("dl", "")));
  }
  servers.toSorted((a, b) => !a.error - !b.error).forEach((server, index) => {
    const [line, notes] = list.children[index].children;
    const [name, state, facts] = line.children;
    const tenants = server.tenants.join(", ");
    write(name, `ClickHouse at ${server.url}`);
    writePill(state, server.error ? "error" : server.state, server.state.replace("_", " "));
    write(facts, [
      `since ${moment(server.since)}`,
      server.state === "idle" && "not probed while it has no work",
      tenants !== "default" && `for ${tenants}`,
      server.seen_by && `as seen by ${server.seen_by}`,
    ].filter(Boolean).join(" · "));
    writeNotes(notes, server.error ? ["error", "remedy"].map((label) => ({ label, text: server[label] })) : [], "error");
  });
}
