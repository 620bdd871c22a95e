// Times and totals as text.
const MIN_UTC_SECONDS = 1e8; // as in schemas/utc.py: a smaller time counts from the start of a recording
const TOTAL_SYMBOLS = { down: "↓", up: "↑", left: "←", right: "→" };

export const isUtcTime = (seconds) => seconds >= MIN_UTC_SECONDS;

export function formatTime(seconds) {
  if (!isUtcTime(seconds)) return `${seconds.toFixed(1)} s`;
  const date = new Date(seconds * 1000);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

// The totals of a line or a zone, one text for each key of `totals`, and then its occupancy.
export function formatTotals({ kind, totals, occupancy }) {
  if (kind === "people") return occupancy == null ? [] : [`${occupancy} now`];
  if (kind === "zone")
    return [formatCount(totals.visits ?? 0, "visit"), ...(occupancy == null ? [] : [`${occupancy} inside`])];
  const texts = Object.entries(totals).map(([direction, count]) => `${TOTAL_SYMBOLS[direction]} ${count}`);
  return texts.length ? texts : ["0"];
}
