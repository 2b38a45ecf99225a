// How a dead letter, and a group of them, are shown.

import { button, element, writeNotes } from "./dom.js";
import { moment, rows } from "./format.js";

const MAX_CHARACTERS = 20000;
const CONTROL_CHARACTER = /[\0-\x08\x0e-\x1f]/;

const joined = (...parts) => parts.filter(Boolean).join(" · ");
const senderOf = (sender) => joined(sender.login, sender.address, sender.user_agent, sender.request_id);

export function titleOf(group) {
  if (!group.reason) return senderOf(group) || "unknown sender";
  const what = [group.problem, group.column].filter(Boolean).join(": ");
  return joined(what, group.reason, group.code && `code ${group.code}`);
}

export function drawGroup(group, show, replay) {
  const [first, last] = [group.first_failed_at, group.last_failed_at].map(moment);
  const action = (label, onclick) =>
    Object.assign(button(label, "", onclick), { ariaLabel: `${label} ${rows(group.rows)}: ${titleOf(group)}` });
  return element("li", "",
    element("strong", "", rows(group.rows)),
    element("div", "",
      element("span", "name", titleOf(group)), " ",
      element("span", "muted", first === last ? last : `${first} to ${last}`),
      element("p", "message", group.example.error)),
    element("div", "bar", action("Show", show), action("Replay", replay)));
}

// Bytes that are not text are spelt as escapes, so that none is hidden.
function contentOf(letter) {
  const text = letter.header + letter.payload;
  if (!(letter.header_base64 || letter.payload_base64 || CONTROL_CHARACTER.test(text))) return { text, isText: true };
  const bytes = ["header", "payload"].flatMap((part) => {
    const exact = letter[`${part}_base64`];
    const all = exact ? Uint8Array.from(atob(exact), (c) => c.charCodeAt()) : new TextEncoder().encode(letter[part]);
    return [...all.subarray(0, MAX_CHARACTERS + 1)];
  });
  const spell = (byte) =>
    byte >= 32 && byte < 127 && byte !== 92 ? String.fromCharCode(byte) : `\\x${byte.toString(16).padStart(2, "0")}`;
  return { text: bytes.map(spell).join(""), isText: false };
}

export function drawLetter(letter, replay) {
  const { text, isText } = contentOf(letter);
  const facts = {
    columns: letter.columns,
    content: joined(
      `${rows(letter.rows)} of ${letter.format}`,
      !isText && "its bytes are not text, and are shown with escapes",
      text.length > MAX_CHARACTERS && "cut short here; an export has all of it"),
    sender: senderOf(letter.sender ?? {}),
    id: joined(letter.id, `taken in by ${letter.sidecar}`),
  };
  const notes = element("dl", "");
  writeNotes(notes, Object.entries(facts).filter(([, fact]) => fact).map(([label, fact]) => ({ label, text: fact })));
  return element("details", "",
    element("summary", "",
      element("span", "muted", moment(letter.failed_at)),
      element("span", "pill warning", letter.reason),
      element("span", "why", letter.error)),
    element("pre", "", text.slice(0, MAX_CHARACTERS)),
    notes,
    button("Replay", "", replay));
}
