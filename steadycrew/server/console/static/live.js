// Keeps a page fresh. The server renders it anew, and only what has changed is replaced, so that a form
// keeps what was typed and a reader keeps their place.
//
// An element with `data-live` and an id is updated child by child. Any other is kept or replaced whole.

import { showTimes } from "./times.js";

// Buttons that appear by themselves take no click for this long: it was meant for what was there before.
const SETTLE_MS = 700;
// When a call has been changed, this is also the time to notice that.
const CHANGED_MS = 3000;
const TIMEOUT_MS = 20000;
// The markup that each element came as. The element itself changes, as when a <details> is opened.
const sources = new WeakMap();
let latest = 0;

const isLive = (element) => element.hasAttribute("data-live");
const sourceOf = (element) => (isLive(element) ? `#${element.id}` : (sources.get(element) ?? element.outerHTML));

function remember(root) {
  const containers = [root, ...root.querySelectorAll("[data-live]")].filter(isLive);
  for (const child of containers.flatMap((container) => [...container.children])) {
    sources.set(child, sourceOf(child));
  }
}

function settle(element, container) {
  const isChange = container.matches(".decide");
  for (const button of element.querySelectorAll(isChange ? "button" : ".decide button")) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), isChange ? CHANGED_MS : SETTLE_MS);
  }
}

/** Make the children of `old` those of `fresh`. */
export function update(old, fresh) {
  old.className = fresh.className;
  if (fresh.dataset.stream) old.dataset.stream = fresh.dataset.stream;
  else delete old.dataset.stream;

  const unused = Map.groupBy(old.children, sourceOf);
  const wanted = [...fresh.children].map((child) => {
    const kept = unused.get(sourceOf(child))?.shift();
    // An element that a stream is feeding is ahead of any page.
    if (kept && isLive(kept) && !kept.isStreaming) update(kept, child);
    if (kept) return kept;
    sources.set(child, sourceOf(child));
    remember(child);
    settle(child, old);
    return child;
  });
  for (const gone of [...unused.values()].flat()) gone.remove();
  wanted.forEach((child, index) => {
    if (old.children[index] !== child) old.insertBefore(child, old.children[index] ?? null);
  });
}

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

/** Say why the page may be out of date. With nothing, stop saying so. */
function showTrouble(...parts) {
  const banner = document.getElementById("trouble");
  const text = parts.map((part) => part.textContent ?? part).join("");
  if (banner.textContent !== text) banner.replaceChildren(...parts);
  banner.hidden = !text;
}

async function fetchPage(address) {
  const response = await fetch(address, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = parse(await response.text());
  if (new URL(response.url).pathname === document.body.dataset.signin) {
    const link = Object.assign(document.createElement("a"), { href: location.href, textContent: "Sign in again" });
    return { trouble: ["You have been signed out. ", link] };
  }
  const problem = page.getElementById("problem")?.textContent ?? `The server answered ${response.status}.`;
  return response.ok ? { page } : { trouble: [problem] };
}

/** Fetch `address`, and update each live part that both pages have. Returns whether that worked. */
export async function refresh(address = location.href) {
  const isWhole = address === location.href;
  const mine = isWhole ? ++latest : latest;
  const { page, trouble } = await fetchPage(address).catch(() => ({
    trouble: ["The server can't be reached. This page keeps trying."],
  }));
  if (mine !== latest) return true; // A later request has overtaken this one.
  showTrouble(...(trouble ?? []));
  if (!page) return false;
  for (const notice of document.querySelectorAll(".problem[data-outage]")) {
    notice.textContent = "That may not have gone through. The server is back, so you can try again.";
  }

  const roots = isWhole ? document.querySelectorAll("[data-live]:not([data-live] *)") : [document.getElementById("waiting")];
  for (const root of roots) {
    const fresh = page.getElementById(root.id);
    if (fresh) update(root, fresh);
  }
  if (isWhole) document.body.dataset.refresh = page.body.dataset.refresh;
  showTimes();
  document.dispatchEvent(new Event("refreshed"));
  return true;
}

remember(document.body);
