// Names and figures as text. Times are in UTC, as in the log and the commands.

export const count = (n) => n.toLocaleString("en");
export const rows = (n) => (n === 1 ? "1 row" : `${count(n)} rows`);
export const keyOf = (lane) => `${lane.tenant}/${lane.table}`;
export const nameOf = (lane) => (["default", ""].includes(lane.tenant) ? lane.table : `${lane.tenant}: ${lane.table}`);
export const sum = (lanes, field) => lanes.reduce((total, lane) => total + lane[field], 0);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function age(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, n]) => seconds >= 2 * n) ?? ["s", 1];
  return `${Math.max(0, Math.round(seconds / length))} ${unit}`;
}

// These two take a time in ISO 8601, or in Unix seconds.
const iso = (time) => new Date(typeof time === "number" ? 1000 * time : time).toISOString();
export const timeOfDay = (time) => iso(time).slice(11, 19);

export function moment(time) {
  const day = iso(time).slice(0, 10);
  return `${new Date().toISOString().startsWith(day) ? "" : `${day} `}${timeOfDay(time)} UTC`;
}

// Parked rows are not delivered, so they count as waiting and not as dead letters.
export const waitingRows = (lanes) => sum(lanes, "backlog_rows") + sum(lanes, "parked_rows");

export function waiting(lanes) {
  return count(waitingRows(lanes)) + (lanes.some((lane) => lane.stuck === "unavailable") ? " + ?" : "");
}

export function oldest(lanes) {
  const ages = lanes.map((lane) => Math.max(lane.oldest_seconds, lane.parked_oldest_seconds));
  return waitingRows(lanes) ? age(Math.max(...ages)) : "–";
}

export function deadLetters(lanes) {
  const stale = lanes.filter((lane) => lane.dead_letters_stale);
  if (stale.some((lane) => !lane.dead_letters_counted_at)) return "unknown";
  return count(sum(lanes, "dead_letters") - sum(lanes, "parked_rows")) + (stale.length ? " (old)" : "");
}

export const senderOf = (sender) => joined(sender.login, sender.address, sender.user_agent, sender.request_id);

// Of a cause or a sender.
export function titleOf(group) {
  if (!group.reason) return senderOf(group) || "unknown sender";
  const what = [group.problem, group.column].filter(Boolean).join(": ");
  return joined(what, group.reason, group.code && `code ${group.code}`);
}
