// One table's view: its state, the orders that it can be given, its latest replays and its dead letters.

import { h, notes } from "./dom.js";
import { count, moment, nameOf, rows } from "./format.js";
import { conditions, timing, totals } from "./lane.js";
import { deadLetterList } from "./letters.js";
import { laneOrders, replayResult } from "./orders.js";
import { address, laneOf } from "./state.js";

const NO_BUFFER = "This table has no buffer now: it was retired, or it has taken no rows.";

export function tableView() {
  const lane = laneOf(address());
  return [
    h("section.card", { id: "table" },
      h("a.muted", { href: "#" }, "‹ All tables"),
      h("div.bar",
        h("h2.name", { id: "title", tabindex: -1 }, nameOf(address())),
        lane && [conditions(lane), h("div.bar.end", laneOrders(lane))]),
      lane && [timing(lane), notes(lane.notes.filter((note) => !note.label.startsWith("replay")), lane.level)],
      !lane && h("p.muted", NO_BUFFER)),
    lane && totals([lane]),
    deadLetterList(),
    lane && replays(lane),
  ];
}

// Whoever ordered them.
function replays({ replay, finished_replays: finished }) {
  if (!replay && !finished.length) return null;
  const ended = finished.map((result) => {
    const { level, text } = replayResult(result);
    return h("li.result", { key: result.id, class: level }, `${moment(result.finished_at)}: ${text}`);
  });
  return h("section.card", { id: "replays" },
    h("h2", "Latest replays"),
    h("ul",
      replay && h("li.result", `Under way: ${count(replay.done)} of ${rows(replay.total)}. ${replay.error ?? ""}`),
      ended));
}
