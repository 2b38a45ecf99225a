// The first view: the totals, the ClickHouse servers, the inserts that are not buffered, and the tables.

import { h, notes, pill } from "./dom.js";
import { joined, moment, nameOf } from "./format.js";
import { totals } from "./lane.js";
import { state } from "./state.js";
import { tableList } from "./tables.js";

export function overview() {
  const { tables, servers, unprotected } = state.status;
  const passedThrough = unprotected.map((insert) => (
    { label: insert.reason, text: `${nameOf(insert)}, last at ${moment(insert.last_at)}: ${insert.remedy}` }
  ));
  return [
    totals(tables),
    h("section.card", { "aria-label": "ClickHouse" },
      h("ul", { id: "servers" }, servers.toSorted((a, b) => !a.error - !b.error).map(serverItem))),
    unprotected.length > 0 && h("section.card", { id: "unprotected" },
      h("h2", "Inserts that are passed through, with no batching and no cover in an outage"),
      notes(passedThrough, "warning")),
    tableList(),
  ];
}

function serverItem(server) {
  const tenants = server.tenants.join(", ");
  const facts = joined(
    `since ${moment(server.since)}`,
    server.state === "idle" && "not probed while it has no work",
    tenants !== "default" && `for ${tenants}`,
    server.seen_by && `as seen by ${server.seen_by}`);
  return h("li",
    h("div.bar",
      h("span.name", `ClickHouse at ${server.url}`),
      pill(server.error ? "error" : server.state, server.state.replaceAll("_", " ")),
      h("span.muted", facts)),
    server.error && notes(["error", "remedy"].map((label) => ({ label, text: server[label] })), "error"));
}
