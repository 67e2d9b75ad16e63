// Shows each <time> in the reader's own time zone.

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const relative = new Intl.RelativeTimeFormat("en");
const full = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

function fromNow(time) {
  const seconds = (time - Date.now()) / 1000;
  const unit = UNITS.find(([, size]) => Math.abs(seconds) >= size);
  if (!unit) return seconds > 5 ? "within a minute" : "just now";
  return relative.format(Math.round(seconds / unit[1]), unit[0]);
}

export function showTimes() {
  for (const element of document.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const format = { full, clock }[element.dataset.style];
    const text = format ? format.format(time) : fromNow(time);
    if (element.textContent !== text) element.textContent = text;
    element.title = full.format(time);
  }
}
