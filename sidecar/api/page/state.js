// All that the page knows. Views read it and keep nothing of their own.

import { keyOf } from "./format.js";

export const state = {
  status: null, // the last reply of /v1/ops/status
  problem: null, // the error of the last poll, if it failed
  history: null,
  login: null, // while a token is needed: what to tell the reader
  listing: null, // the dead letters of the table on show
  outcomes: [], // what became of each order that was given in this tab, newest first
};

export const changed = () => dispatchEvent(new Event("statechange"));

// The sidecar's clock at the last status, in Unix time.
export const now = () => Date.parse(state.status.time) / 1000;

export const laneOf = (table) => state.status.tables.find((lane) => keyOf(lane) === keyOf(table));

// The address says what is on show: `find` among the tables, or one `table` of a `tenant`. For a table, `by`
// groups its letters, `group` and `search` select some, and `letter` is the id of the one that is open.
export function address() {
  return { tenant: "default", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

export function link(parts) {
  const given = Object.entries(parts).filter(([name, value]) => value && !(name === "tenant" && value === "default"));
  return `#${new URLSearchParams(given)}`;
}

// For what is being typed, which Back should not undo letter by letter.
export function amendAddress(parts) {
  history.replaceState(null, "", link({ ...address(), ...parts }));
  changed();
}
