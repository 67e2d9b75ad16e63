// Sends forms in the background, so that one that is refused keeps what was typed and says why.

import { refresh } from "./live.js";

let wantsFocus = false;

export function showProblem(form, error) {
  form.querySelector(".problem")?.remove();
  if (!error) return;
  const notice = Object.assign(document.createElement("p"), { className: "notice bad problem", role: "alert" });
  notice.textContent = error.message;
  notice.toggleAttribute("data-outage", error.type === "ServerError");
  form.prepend(notice);
  notice.scrollIntoView({ block: "nearest" });
}

/** Gives `{location}`, the page to show next, or `{error}`. */
export async function post(form, body) {
  try {
    // `form.action` would give the field of that name.
    const response = await fetch(form.getAttribute("action"), { method: "POST", body, headers: { Accept: "application/json" } });
    return await response.json();
  } catch {
    return { error: { message: "The server didn't answer, so this may or may not have arrived." } };
  }
}

async function send(form, submitter) {
  const stays = form.closest("[data-stay]");
  showProblem(form, null);
  form.ariaBusy = "true";
  const { location: address, error } = await post(form, new FormData(form, submitter));
  form.ariaBusy = null;
  showProblem(form, error);
  // Going back must not lead to such a form: its key is used, so it would give the same result again.
  if (address && "leave" in form.dataset) return location.replace(address);
  if (address && !stays) history.replaceState(null, "", address);
  wantsFocus = !error;
  // After an error too: if somebody else was first, the page then shows their decision.
  await refresh();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method !== "post" || "plain" in form.dataset) return;
  event.preventDefault();
  if (!form.ariaBusy && (!form.dataset.confirm || confirm(form.dataset.confirm))) send(form, event.submitter);
});

// The button that had the focus is gone once it has done its work.
document.addEventListener("refreshed", () => {
  if (!wantsFocus || document.activeElement !== document.body) return;
  wantsFocus = false;
  (document.querySelector("#composer textarea, .links a") ?? document.querySelector(".back"))?.focus({ preventScroll: true });
});

document.addEventListener("change", ({ target }) => {
  if (target.matches(".filters select")) target.form.requestSubmit();
});

// This event doesn't bubble, so it is caught on its way down.
document.addEventListener(
  "toggle",
  ({ target }) => {
    if (target.matches(".decide details[open]")) target.querySelector("label > *")?.focus();
  },
  true,
);
