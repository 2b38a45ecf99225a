// Charts of the backlog: the history that the sidecar keeps, and then the latest status.

import { ask } from "./api.js";
import { element } from "./dom.js";
import { count, keyOf, moment, rows, sum } from "./format.js";

let history = { step_seconds: 0, times: [], tables: new Map() };
let loadedAt = -Infinity;
let now = 0;

// `time` is that of the latest status, so that only the sidecar's clock is used.
export async function updateHistory(time) {
  now = Date.parse(time) / 1000;
  if (Math.abs(now - loadedAt) < history.step_seconds) return;
  const reply = await ask("GET", "history");
  history = { ...reply, tables: new Map(reply.tables.map((table) => [keyOf(table), table.backlog_rows])) };
  loadedAt = now;
}

// Pairs of a time and the rows that waited for these tables.
function series(lanes) {
  const known = lanes.map((lane) => history.tables.get(keyOf(lane))).filter(Boolean);
  const past = history.times.map((at, index) => [at, sum(known, index)]).filter(([at]) => at < now);
  return [...past, [now, sum(lanes, "backlog_rows")]];
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function plot(points, top) {
  const start = points[0][0];
  const runs = []; // the line breaks where the sidecar could take no sample
  points.forEach(([at, value], index) => {
    if (!index || at - points[index - 1][0] > 4 * history.step_seconds) runs.push([]);
    runs.at(-1).push([+((100 * (at - start)) / (now - start || 1)).toFixed(2), +(100 - (100 * value) / top).toFixed(1)]);
  });
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  for (const run of runs) {
    svg.append(
      shape("polygon", { class: "area", points: [[run[0][0], 100], ...run, [run.at(-1)[0], 100]].join(" ") }),
      shape("polyline", { class: "line", points: run.join(" ") }),
    );
  }
  return svg;
}

const peakOf = (points) => Math.max(...points.map(([, value]) => value));

export function drawTrend(cell, lane) {
  const points = lane.backlog_rows || history.tables.has(keyOf(lane)) ? series([lane]) : null;
  cell.replaceChildren(points ? plot(points, peakOf(points) || 1) : "");
}

export function drawChart(figure, lanes) {
  const points = series(lanes);
  const [start, peak] = [points[0][0], peakOf(points)];
  const unit = 10 ** Math.floor(Math.log10(peak || 1));
  const top = unit * [2, 4, 6, 8, 10].find((factor) => factor * unit >= peak);
  const labels = (className, texts) => element("div", className, ...texts.map((text) => element("span", "", text)));
  figure.replaceChildren(
    element("figcaption", "", element("span", "", "Backlog over time"), element("span", "", `peak ${rows(peak)}`)),
    labels("scale", [top, top / 2, 0].map(count)),
    plot(points, top),
    labels("times", [start, (start + now) / 2, now].map((at) => moment(1000 * at))),
  );
}
