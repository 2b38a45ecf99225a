// The orders that an operator can give. Each has an outcome of its own, which stays until it is dismissed.

import { ask } from "./api.js";
import { button, h } from "./dom.js";
import { count, joined, moment, nameOf, rows, titleOf } from "./format.js";
import { reloadListing } from "./listing.js";
import { changed, laneOf, now, state } from "./state.js";

const CAUSES_NAMED = 5;

let given = 0;

// `subject` names what the order acts on, which takes no second order until this one has ended.
// `work` gives the outcome's `level` and `text`, or a `replay` to follow, or nothing if it was called off.
function orderButton(label, subject, title, work, attributes = {}) {
  const isBusy = state.outcomes.some((outcome) => outcome.pending && outcome.subject === subject);
  const give = async () => {
    const outcome = { key: ++given, subject, title, at: now(), pending: true, text: "sending the order…" };
    state.outcomes.unshift(outcome);
    changed();
    const result = await work().catch((error) => (
      { level: "error", text: error.status ? `refused: ${error.message}.` : `not confirmed. ${error.message}.` }
    ));
    if (!result) return dismiss(outcome);
    if (result.replay) Object.assign(outcome, result, { answeredAt: performance.now() });
    else conclude(outcome, result);
    changed();
  };
  return button(label, give, { ...attributes, enabled: !isBusy && !state.problem });
}

function conclude(outcome, result) {
  Object.assign(outcome, result, { pending: false });
  reloadListing();
}

function dismiss(outcome) {
  state.outcomes = state.outcomes.filter((other) => other !== outcome);
  changed();
}

export function laneOrders(lane) {
  const name = nameOf(lane);
  const order = (label, route, done, question) => orderButton(label, name, `${label}: ${name}`, async () => {
    if (question && !confirm(question)) return null;
    const { confirmed } = await ask("POST", route, { tenant: lane.tenant, table: lane.table });
    if (confirmed) return { level: "ok", text: done };
    return { level: "warning", text: "the order is stored, but no worker has confirmed it yet." };
  });
  const isPaused = lane.state === "paused";
  const isFailing = Boolean(lane.failing_since) && !isPaused;
  const skipping = `Send the batch that ${name} is stuck on to the dead letters?`;
  return [
    lane.loss && order("Acknowledge loss", "acknowledge", "only a new loss will show again."),
    isFailing && lane.scope === "table" && lane.backlog_rows > 0 &&
      order("Skip batch", "skip", "the batch is among the dead letters.", skipping),
    isFailing && order("Retry now", "resume", "a retry was ordered."),
    isPaused ? order("Resume", "resume", "delivery was resumed.") : order("Pause", "pause", "delivery was paused."),
  ];
}

// `target` has the API's `filters`, the time `until` which its `rows` were counted, and `what` they are.
// With `ask`, a replay is confirmed too.
export function letterOrders(target, suffix = "") {
  const order = (verb, work, style) => orderButton(
    verb + suffix,
    JSON.stringify(target.filters),
    `${verb} ${rows(target.rows)} of ${nameOf(target.filters)} (${target.what})`,
    () => work(target, { ...target.filters, until: target.until }),
    { class: style, "aria-label": suffix ? null : `${verb} ${rows(target.rows)}: ${target.what}` });
  return [order("Replay", replay), order("Purge", purge, "danger")];
}

// Counts the letters anew and asks. Returns that count, or null if the reader declines.
async function agreed(question, filters) {
  const stats = await ask("GET", "dlq/stats", { ...filters, by: "cause", limit: CAUSES_NAMED });
  if (!stats.total) return { total: 0, warning: stats.warning };
  const remarks = { parked: " (not yet delivered)", in_doubt: " (may be in the table already)" };
  const lines = [
    question(`${rows(stats.total)} of ${nameOf(filters)}`),
    ...stats.groups.map((cause) => `${rows(cause.rows)}: ${titleOf(cause)}${remarks[cause.reason] ?? ""}`),
    stats.more_groups && `and ${count(stats.more_groups)} smaller causes`,
    stats.warning && `Note that ${stats.warning}`,
  ];
  return confirm(lines.filter(Boolean).join("\n")) ? stats : null;
}

function nothingFound(warning) {
  if (warning) return { level: "error", text: `nothing was done: ${warning}.` };
  return { level: "warning", text: "nothing was done, because these letters were replayed or purged meanwhile." };
}

async function replay(target, filters) {
  if (target.ask && !(await agreed((what) => `Replay ${what}?`, filters))) return null;
  const reply = await ask("POST", "dlq/replay", filters);
  return reply.replay ? { replay: reply.replay, table: filters, text: "ordered." } : nothingFound(reply.warning);
}

async function purge(target, filters) {
  const stats = await agreed((what) => `Delete ${what} for good?`, filters);
  if (!stats) return null;
  if (!stats.total) return nothingFound(stats.warning);
  const { purged, warning } = await ask("POST", "dlq/purge", { ...filters, at_most: stats.total });
  return { level: warning ? "warning" : "ok", text: `${rows(purged)} deleted${warning ? `, but ${warning}` : ""}.` };
}

export function replayResult({ delivered, deduplicated, failed_again: failed, error }) {
  const figures = [`${count(delivered)} delivered`, `${count(failed)} failed again`];
  if (deduplicated) figures.push(`${count(deduplicated)} dropped as repeats`);
  let level = "ok";
  if (failed) level = "warning";
  if (error || (failed && !delivered && !deduplicated)) level = "error";
  return { level, text: joined(figures.join(", "), error) };
}

// Brings each replay's outcome up to a status that was asked for at `askedAt`.
export function followReplays(askedAt) {
  for (const outcome of state.outcomes.filter((one) => one.pending && one.replay && one.answeredAt < askedAt)) {
    const lane = laneOf(outcome.table);
    const result = lane?.finished_replays.find(({ id }) => id === outcome.replay);
    if (result) conclude(outcome, replayResult(result));
    else if (lane?.replay) outcome.text = progress(lane);
    else conclude(outcome, { level: "warning", text: "it has ended, and its result is no longer known." });
  }
}

function progress({ replay: { done, total, error }, state: laneState }) {
  if (error) return `waiting, because ${error}`;
  if (["paused", "backoff", "parked"].includes(laneState)) return "waiting until the table takes inserts.";
  return `under way. This table's replays have sent ${count(done)} of ${rows(total)}.`;
}

export function outcomeList() {
  const item = (outcome) =>
    h("li.result", { key: outcome.key, class: outcome.level },
      h("span", `${moment(outcome.at)} `, h("span.name", `${outcome.title}: `), outcome.text),
      !outcome.pending && button("×", () => dismiss(outcome), { "aria-label": "Dismiss" }));
  return h("ul", { id: "outcomes", "aria-live": "polite", "aria-label": "Outcomes of your orders" }, state.outcomes.map(item));
}
