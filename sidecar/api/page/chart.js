// Charts of the rows that wait: the history that the sidecar keeps, and then the latest status.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { count, keyOf, rows, sum, timeOfDay, waitingRows } from "./format.js";
import { now, state } from "./state.js";

// `time` is that of the latest status, so that only the sidecar's clock is used.
export async function updateHistory(time) {
  const at = Date.parse(time) / 1000;
  if (state.history && Math.abs(at - state.history.loadedAt) < state.history.step_seconds) return;
  const reply = await ask("GET", "history");
  const waited = (table) => table.backlog_rows.map((backlog, index) => backlog + table.parked_rows[index]);
  state.history = { ...reply, loadedAt: at, tables: new Map(reply.tables.map((table) => [keyOf(table), waited(table)])) };
}

// Pairs of a time and the rows that waited for these tables.
function series(lanes) {
  const { times, tables } = state.history;
  const known = lanes.map((lane) => tables.get(keyOf(lane))).filter(Boolean);
  const past = times.map((at, index) => [at, sum(known, index)]).filter(([at]) => at < now());
  return [...past, [now(), waitingRows(lanes)]];
}

function plot(points, top) {
  const [start, end] = [points[0][0], points.at(-1)[0]];
  const runs = []; // the line breaks where the sidecar could take no sample
  points.forEach(([at, value], index) => {
    if (!index || at - points[index - 1][0] > 4 * state.history.step_seconds) runs.push([]);
    runs.at(-1).push([+((100 * (at - start)) / (end - start || 1)).toFixed(2), +(100 - (100 * value) / top).toFixed(1)]);
  });
  return h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
    runs.map((run) => [
      h("polygon.area", { points: [[run[0][0], 100], ...run, [run.at(-1)[0], 100]].join(" ") }),
      h("polyline.line", { points: run.join(" ") }),
    ]));
}

const peakOf = (points) => Math.max(...points.map(([, value]) => value));

export function trend(lane) {
  if (!waitingRows([lane]) && !state.history.tables.has(keyOf(lane))) return null;
  const points = series([lane]);
  return plot(points, peakOf(points) || 1);
}

export function chart(lanes) {
  const points = series(lanes);
  const [start, peak] = [points[0][0], peakOf(points)];
  const unit = 10 ** Math.floor(Math.log10(peak || 1));
  const top = unit * [2, 4, 6, 8, 10].find((factor) => factor * unit >= peak);
  return h("figure", { id: "chart" },
    h("figcaption", h("span", "Rows waiting, by time in UTC"), h("span", `peak ${rows(peak)}`)),
    h("div.scale", [top, top / 2, 0].map((value) => h("span", count(value)))),
    plot(points, top),
    h("div.times", [start, (start + now()) / 2, now()].map((at) => h("span", timeOfDay(at)))));
}
