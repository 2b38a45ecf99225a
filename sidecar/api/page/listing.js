// Keeps `state.listing` current: the groups and letters that the address selects.

import { ask } from "./api.js";
import { address, changed, laneOf, state } from "./state.js";

const PAGE_LETTERS = 25;
const TYPING_MS = 250;
const RETRY_MS = 3000;
const LEAST_PAUSE_MS = 500;

// The letters that the address selects, as the API's filters.
export function selection() {
  const { tenant, table, group, search } = address();
  return { tenant, table, group, search };
}

// It changes whenever the letters may have.
function version() {
  const lane = laneOf(address());
  const moved = lane && [lane.dead_letters, lane.dead_lettered_total, lane.dead_letters_stale, lane.finished_replays[0]?.id];
  return JSON.stringify(moved);
}

export function isCurrent() {
  const { letter } = address();
  const { listing } = state;
  const knowsLetter = !letter || letter === listing.openId || listing.letters?.some(({ id }) => id === letter);
  return listing.version === version() && listing.loadedFor === listing.requests && Boolean(knowsLetter);
}

// For what the reader has just done, which does not wait for the pause between two loads.
export function reloadListing() {
  if (state.listing) state.listing.requests += 1;
}

export function showMore() {
  state.listing.wanted += PAGE_LETTERS;
  reloadListing();
  changed();
}

// Called before each drawing. A store that is left alone can sleep, so nothing is asked unless letters moved.
export function updateListing() {
  const { table, by = "cause", letter, search } = address();
  if (!table) {
    state.listing = null;
    return;
  }
  const key = JSON.stringify([selection(), by]);
  if (state.listing?.key !== key) {
    state.listing = { key, by, wanted: PAGE_LETTERS, requests: 0, askedFor: 0, notBefore: performance.now() + (search ? TYPING_MS : 0) };
    setTimeout(changed, TYPING_MS + 1);
  }
  const { listing } = state;
  if (state.problem) listing.version = null; // anything may happen while the sidecar is away
  const isOld = (!isCurrent() || listing.trouble) && performance.now() >= listing.notBefore;
  const isDue = isOld || listing.askedFor !== listing.requests;
  if (isDue && !listing.loading && !state.problem) load(listing, selection(), letter);
}

// A reply for a listing that is no longer on show changes only that listing.
async function load(listing, filters, openId) {
  const [began, loadedVersion] = [performance.now(), version()];
  Object.assign(listing, { loading: true, askedFor: listing.requests });
  try {
    const [stats, page] = await Promise.all([
      ask("GET", "dlq/stats", { ...filters, by: listing.by }),
      firstLetters(filters, listing.wanted),
    ]);
    if (openId && !page.letters.some((letter) => letter.id === openId)) {
      const linked = await firstLetters({ tenant: filters.tenant, table: filters.table, id: openId }, 1);
      page.letters.unshift(...linked.letters);
    }
    Object.assign(listing, page, { stats, openId, version: loadedVersion, loadedFor: listing.askedFor });
    listing.trouble = page.warning ?? stats.warning;
  } catch (error) {
    listing.trouble = error.message;
  }
  listing.loading = false;
  // While letters keep coming, the sidecar spends at most a fifth of its time on this page.
  const pause = Math.max(listing.trouble ? RETRY_MS : LEAST_PAUSE_MS, 4 * (performance.now() - began));
  listing.notBefore = performance.now() + pause;
  changed();
}

async function firstLetters(filters, wanted) {
  const letters = new Map(); // by id, since a row that fails again is briefly there twice
  let page = {};
  let warning;
  do {
    page = await ask("GET", "dlq", { ...filters, next: page.next, limit: wanted - letters.size });
    for (const letter of page.dead_letters) letters.set(letter.id, letter);
    warning ??= page.warning;
  } while (page.next && letters.size < wanted);
  return { letters: [...letters.values()], hasMore: Boolean(page.next), warning };
}
