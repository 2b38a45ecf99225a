// A table's dead letters: their groups, and the letters themselves.

import { button, h, notes, pill } from "./dom.js";
import { count, joined, moment, rows, senderOf, titleOf } from "./format.js";
import { isCurrent, selection, showMore } from "./listing.js";
import { letterOrders } from "./orders.js";
import { address, amendAddress, laneOf, link, now, state } from "./state.js";

const MAX_CHARACTERS = 20000;
const PREVIEW_CHARACTERS = 400;
const CONTROL_CHARACTER = /[\0-\x08\x0e-\x1f]/;
const IN_DOUBT = "The table may have these rows already. Look for them there before you replay or purge this letter.";

const relative = (parts) => link({ ...address(), ...parts });

export function deadLetterList() {
  const { search = "", group } = address();
  const { by, stats, letters = [], hasMore } = state.listing;
  const grouping = (name) =>
    h("a", { href: relative({ by: name }), "aria-current": by === name ? true : null }, `by ${name}`);
  return h("section.card", { id: "dlq", "aria-busy": !isCurrent() },
    h("div.bar",
      h("h2", laneOf(address())?.parked_rows ? "Dead letters and parked rows" : "Dead letters"),
      h("nav.tabs", { "aria-label": "Group dead letters" }, grouping("cause"), grouping("sender")),
      h("input.end", {
        type: "search", "aria-label": "Search dead letters", placeholder: "Search row, error or id", maxlength: 1000,
        value: search, oninput: (event) => amendAddress({ search: event.target.value, letter: "" }),
      })),
    h("div.bar",
      h("span.muted", { id: "dlq-note", role: "status" }, summary()),
      group && h("a", { href: relative({ group: "", letter: "" }) }, "Show all groups"),
      stats?.total > 0 && h("div.bar.end", letterOrders(everything(stats), " all"))),
    state.listing.trouble && h("p.result.error", { id: "dlq-trouble" }, `This list is not complete, and will be tried again: ${state.listing.trouble}.`),
    h("ul", { id: "groups" }, stats?.groups.map(groupItem)),
    h("ul", { id: "letters" }, letters.map(letterItem)),
    hasMore && button("Show more", showMore));
}

function summary() {
  const { stats, letters, trouble } = state.listing;
  const { search, group, letter } = address();
  if (!stats) return trouble ? "" : "Loading…";
  const none = trouble ? "None can be listed" : `There are none${search || group ? " that match" : ""}`;
  return joined(
    stats.total ? `${rows(stats.total)}${search || group ? " selected" : ""}` : none,
    stats.more_groups && `${count(stats.more_groups)} smaller groups are left out`,
    letter && isCurrent() && !trouble && !letters.some(({ id }) => id === letter) && `letter ${letter} is no longer here`,
    !isCurrent() && !state.problem && "updating…");
}

// An order covers the letters that were counted beside its button, and none that came later.
const justAfter = (time) => new Date(Date.parse(time) + 1).toISOString();

function everything({ total, groups, more_groups: hasMore }) {
  const latest = hasMore ? 1000 * now() : Math.max(...groups.map((group) => Date.parse(group.last_failed_at)));
  const { search, group } = address();
  const what = joined(group ? titleOf(groups[0]) : "all causes", search && `holding “${search}”`);
  return { filters: selection(), until: new Date(latest + 1).toISOString(), rows: total, what, ask: true };
}

function groupItem(group) {
  const [first, last] = [group.first_failed_at, group.last_failed_at].map(moment);
  // A replay sends letters that are in doubt only if it names them, or their reason.
  const isInDoubt = group.reason === "in_doubt";
  const filters = { ...selection(), group: group.group, reason: isInDoubt ? group.reason : undefined };
  const target = { filters, until: justAfter(group.last_failed_at), rows: group.rows, what: titleOf(group) };
  const show = { href: relative({ group: group.group, letter: "" }), "aria-label": `Show ${rows(group.rows)}: ${titleOf(group)}` };
  return h("li", { key: group.group },
    h("strong", rows(group.rows)),
    h("div",
      h("a.name", show, titleOf(group)), " ",
      h("span.muted", first === last ? last : `${first.replace(" UTC", "")} to ${last}`),
      h("p.message.clamped", group.example.error)),
    h("div.bar", letterOrders({ ...target, ask: isInDoubt })));
}

// Bytes that are not text are spelt as escapes, so that none is hidden.
function contentOf(letter, parts, most) {
  const text = parts.map((part) => letter[part].slice(0, most + 1)).join("");
  const isText = !parts.some((part) => letter[`${part}_base64`]) && !CONTROL_CHARACTER.test(text);
  if (isText) return { text, isText };
  const bytes = parts.flatMap((part) => {
    const exact = letter[`${part}_base64`]?.slice(0, 4 * most);
    if (exact) return Array.from(atob(exact), (character) => character.charCodeAt());
    return [...new TextEncoder().encode(letter[part].slice(0, most + 1))];
  });
  const spell = (byte) =>
    byte >= 32 && byte < 127 && byte !== 92 ? String.fromCharCode(byte) : `\\x${byte.toString(16).padStart(2, "0")}`;
  return { text: bytes.map(spell).join(""), isText };
}

// Only the first line is a link, so that selecting the row or the message does not open or close the letter.
function letterItem(letter) {
  const isOpen = address().letter === letter.id;
  const preview = () => contentOf(letter, ["payload"], PREVIEW_CHARACTERS).text.slice(0, PREVIEW_CHARACTERS).trimEnd();
  return h("li", { key: letter.id },
    h("a.summary", { href: relative({ letter: isOpen ? "" : letter.id }), "aria-expanded": isOpen },
      h("span.muted", moment(letter.failed_at)),
      pill("warning", letter.reason),
      letter.in_doubt && pill("error", "may be in the table"),
      letter.rows > 1 && h("span.muted", rows(letter.rows))),
    !isOpen && [h("p.row.clamped", preview()), h("p.message.clamped", letter.error)],
    isOpen && letterDetails(letter));
}

function letterDetails(letter) {
  const { text, isText } = contentOf(letter, ["header", "payload"], MAX_CHARACTERS);
  const facts = {
    "in doubt": letter.in_doubt && IN_DOUBT,
    columns: letter.columns,
    content: joined(
      `${rows(letter.rows)} of ${letter.format}`,
      !isText && "its bytes are not text, and are shown with escapes",
      text.length > MAX_CHARACTERS && "cut short here; an export has all of it"),
    sender: senderOf(letter.sender),
    received: `${moment(letter.received_at)}, by ${letter.sidecar}`,
    id: letter.id,
  };
  const target = {
    filters: { tenant: letter.tenant, table: letter.table, id: letter.id },
    until: justAfter(letter.failed_at), rows: letter.rows, what: `letter ${letter.id}`, ask: letter.in_doubt,
  };
  return [
    h("pre", text.slice(0, MAX_CHARACTERS)),
    h("p.message", letter.error),
    notes(Object.entries(facts).filter(([, fact]) => fact).map(([label, fact]) => ({ label, text: fact }))),
    h("div.bar", letterOrders(target)),
  ];
}
