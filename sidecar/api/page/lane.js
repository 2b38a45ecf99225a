// What both the overview and a table's own view say of tables.

import { chart } from "./chart.js";
import { h, pill } from "./dom.js";
import { age, count, deadLetters, joined, moment, oldest, sum, waiting } from "./format.js";
import { now } from "./state.js";

export function totals(lanes) {
  const total = (id, label, figure, detail) => h("div", h("dt", label), h("dd", { id }, figure), detail && h("dd.muted", detail));
  const parked = sum(lanes, "parked_rows");
  return h("section.card.overview", { "aria-label": "Totals" },
    h("dl.totals",
      total("total-waiting", "Rows waiting", waiting(lanes), parked > 0 && `${count(parked)} of them parked`),
      total("total-oldest", "Oldest row", oldest(lanes)),
      total("total-delivered", "Rows delivered", count(sum(lanes, "delivered_total"))),
      total("total-dead", "Dead letters", deadLetters(lanes))),
    chart(lanes));
}

// The most urgent condition, such as "full", must not hide that the table is paused or parked.
export function conditions(lane) {
  const isHidden = ["paused", "parked"].includes(lane.state) && lane.state !== lane.condition;
  return h("span.pills", pill(lane.level, lane.condition), isHidden && pill("warning", lane.state));
}

// Since when it is paused or failing, and when it tries next.
export function timing(lane) {
  const since = (what, at) => `${what} for ${age(now() - at)}, since ${moment(at)}`;
  const left = lane.next_retry_at - now();
  const text = joined(
    lane.paused_since && since("Paused", lane.paused_since),
    lane.failing_since && since("Failing", lane.failing_since),
    lane.next_retry_at && (left < 1 ? "retrying now" : `next retry in ${age(left)}`));
  return text && h("p.timing", text);
}
