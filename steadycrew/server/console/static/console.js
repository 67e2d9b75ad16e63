// What every signed-in page runs. The pages work without it, but don't update by themselves.

import "./forms.js";
import { refresh } from "./live.js";
import { showTimes } from "./times.js";

// A page that doesn't change by itself still keeps the inbox's count fresh, this often.
const MENU_SECONDS = 4;

const seconds = () => Number(document.body.dataset.refresh);

async function keepFresh() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (seconds() || MENU_SECONDS)));
    if (!document.hidden) await refresh(seconds() ? location.href : document.body.dataset.menu);
  }
}

function moveThroughRows(event) {
  const step = { j: 1, k: -1 }[event.key];
  if (!step || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  const rows = [...document.querySelectorAll("[data-row]")];
  rows[Math.max(0, rows.indexOf(document.activeElement) + step)]?.focus();
}

document.addEventListener("keydown", moveThroughRows);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
showTimes();
keepFresh();
