// Names and figures as text.

export const count = (n) => n.toLocaleString("en");
export const rows = (n) => (n === 1 ? "1 row" : `${count(n)} rows`);
export const keyOf = (lane) => `${lane.tenant}/${lane.table}`;
export const nameOf = (lane) => (["default", ""].includes(lane.tenant) ? lane.table : `${lane.tenant}: ${lane.table}`);
export const sum = (lanes, field) => lanes.reduce((total, lane) => total + lane[field], 0);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function age(seconds) {
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, n]) => seconds >= 2 * n) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}

// In the browser's zone, with the date unless it is today's. Takes what `new Date` does.
export function moment(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

// Without the parked rows, which are not at fault.
export function deadLetters(lanes) {
  const stale = lanes.filter((lane) => lane.dead_letters_stale);
  if (stale.some((lane) => !lane.dead_letters_counted_at)) return "unknown";
  return count(sum(lanes, "dead_letters") - sum(lanes, "parked_rows")) + (stale.length ? " (old)" : "");
}
