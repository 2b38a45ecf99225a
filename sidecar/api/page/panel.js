// One table's panel: its state and chart, and its dead letters to read and replay.

import { ask } from "./api.js";
import { drawChart } from "./chart.js";
import { $, write, writeNotes, writePill } from "./dom.js";
import { count, keyOf, moment, nameOf, rows } from "./format.js";
import { drawGroup, drawLetter, titleOf } from "./letters.js";

const PAGE_LETTERS = 25;

let lanes = [];
// The table on show: its `filter`, the `opener` that gets the focus back, and the `listing` of its letters.
// A reply is shown only while the object that asked for it is still the current one.
let opened = null;

export const addressOf = (lane) => `#${encodeURIComponent(keyOf(lane))}`;
const laneOf = (panel) => lanes.find((lane) => keyOf(lane) === keyOf(panel.filter));

export function openPanel({ tenant, table }, opener) {
  opened = { filter: { tenant, table }, opener };
  opened.lastReplay = laneOf(opened).finished_replays[0]?.id;
  history.replaceState(null, "", addressOf(opened.filter));
  write($("dlq-title"), nameOf(opened.filter));
  $("dlq").hidden = false;
  drawPanel(lanes);
  list();
  $("dlq-title").focus();
  $("dlq").scrollIntoView();
}

function closePanel() {
  (opened.opener?.isConnected ? opened.opener : $("search")).focus({ preventScroll: true });
  opened = null;
  $("dlq").hidden = true;
  document.activeElement.scrollIntoView({ block: "center" });
  history.replaceState(null, "", location.pathname);
}

export function drawPanel(latest) {
  lanes = latest;
  const lane = opened ? laneOf(opened) : lanes.find((lane) => addressOf(lane) === location.hash);
  if (!lane) return;
  if (!opened) return openPanel(lane); // the page was reloaded, or reached by a link
  writePill($("dlq-state"), lane.level, lane.condition);
  writeNotes($("dlq-notes"), lane.notes.filter((note) => note.label !== "replay"), lane.level);
  drawChart($("dlq-chart"), [lane]);
  write($("dlq-replay"), opened.outcome ?? replayText(lane));
  if (opened.lastReplay !== lane.finished_replays[0]?.id) {
    opened.lastReplay = lane.finished_replays[0]?.id;
    list();
  }
}

function replayText({ replay, finished_replays: finished }) {
  const ended = opened.ordered ? finished.find(({ id }) => id === opened.ordered) : !replay && finished[0];
  if (!ended && replay) return `Replaying: ${count(replay.done)} of ${rows(replay.total)}. ${replay.error ?? ""}`;
  if (!ended) return opened.ordered ? "Replaying…" : "";
  const result = `${count(ended.delivered)} delivered, ${count(ended.failed_again)} failed again`;
  return `Replay ended at ${moment(1000 * ended.finished_at)}: ${result}. ${ended.error ?? ""}`;
}

async function replay(filter) {
  const panel = opened;
  if (panel.ordering) return;
  Object.assign(panel, { ordering: true, outcome: "Ordering the replay…" });
  drawPanel(lanes);
  $("dlq-replay").focus(); // the button that was pressed goes when the letters are listed again
  try {
    const reply = await ask("POST", "dlq/replay", { ...panel.filter, ...filter });
    panel.ordered = reply.replay; // its id
    if (panel === opened) write($("dlq-note"), reply.warning ?? "");
    panel.outcome = reply.replay ? null : "No letter was found to replay.";
  } catch (error) {
    panel.outcome = `The replay was not confirmed: ${error.message}.`;
  }
  panel.ordering = false;
  drawPanel(lanes);
}

// Lists the groups and the first letters anew; or, given a group, only that group's letters.
function list(group) {
  const emptied = group ? [$("letters")] : [$("letters"), $("groups")];
  const losesFocus = [...emptied, $("more")].some((part) => part.contains(document.activeElement));
  for (const part of emptied) part.replaceChildren();
  write($("letters-title"), group ? `Letters: ${titleOf(group)}` : "All letters");
  if (group) $("letters-title").focus();
  else if (losesFocus) $("refresh").focus();
  $("more").hidden = true;
  opened.listing = { filter: { ...opened.filter, ...(group && { group: group.group }) }, next: "" };
  load({ withGroups: !group });
}

// Adds the next page of the listing.
async function load({ withGroups }) {
  const { listing } = opened;
  if (listing.loading) return;
  listing.loading = true;
  write($("dlq-note"), "Loading…");
  $("dlq").ariaBusy = true;
  const [page, stats] = await Promise.all([
    ask("GET", "dlq", { ...listing.filter, next: listing.next, limit: PAGE_LETTERS }),
    withGroups && ask("GET", "dlq/stats", { ...listing.filter, by: $("by").value }),
  ]).catch((error) => [{ dead_letters: [], next: listing.next, warning: `Not loaded: ${error.message}.` }]);
  listing.loading = false;
  if (listing !== opened?.listing) return;

  const letters = page.dead_letters.map((letter) => drawLetter(letter, () => replay({ id: letter.id })));
  $("letters").append(...letters);
  for (const group of stats?.groups ?? []) {
    $("groups").append(drawGroup(group, () => list(group), () => replay({ group: group.group })));
  }
  const omitted = stats?.more_groups ? `${count(stats.more_groups)} smaller groups are left out.` : "";
  write($("dlq-note"), page.warning ?? stats?.warning ?? ($("letters").firstChild ? omitted : "There are none."));
  $("dlq").ariaBusy = false;
  listing.next = page.next;
  if (document.activeElement === $("more")) (letters[0]?.firstChild ?? (page.next ? $("more") : $("refresh"))).focus();
  $("more").hidden = !page.next;
}

$("more").onclick = () => load({ withGroups: false });
$("close").onclick = closePanel;
$("dlq").onkeydown = (event) => {
  if (event.key === "Escape") closePanel();
};
$("by").onchange = () => list();
$("refresh").onclick = () => {
  opened.outcome = null;
  list();
};
$("replay-all").onclick = () => {
  if (confirm(`Replay every dead letter of ${nameOf(opened.filter)}?`)) replay({});
};
window.onhashchange = () => {
  opened = null;
  $("dlq").hidden = true;
  drawPanel(lanes);
};
