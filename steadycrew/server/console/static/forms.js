// Sends forms in the background, so that one that is refused keeps what was typed and says why.

import { refresh } from "./live.js";

function showProblem(form, message) {
  form.querySelector(".problem")?.remove();
  if (!message) return;
  const notice = Object.assign(document.createElement("p"), { className: "notice bad problem", textContent: message });
  notice.role = "alert";
  form.prepend(notice);
  notice.scrollIntoView({ block: "nearest" });
}

async function post(form, body) {
  try {
    // `form.action` would give the field of that name.
    const response = await fetch(form.getAttribute("action"), { method: "POST", body, headers: { Accept: "application/json" } });
    return await response.json();
  } catch {
    return { error: { message: "The server didn't answer, so this may or may not have arrived." } };
  }
}

async function send(form, submitter) {
  const body = new FormData(form, submitter);
  const stays = form.closest("[data-stay]") && form.id !== "composer";
  showProblem(form, null);
  form.ariaBusy = "true";
  const { location: address, error } = await post(form, body);
  form.ariaBusy = null;
  if (error) {
    showProblem(form, error.message);
    form.dispatchEvent(new CustomEvent("refused", { detail: error }));
  } else {
    form.dispatchEvent(new CustomEvent("sent", { detail: body }));
    if (!stays) history.replaceState(null, "", address);
  }
  // After an error too: if somebody else was first, the page then shows their decision.
  await refresh();
  if (document.activeElement === document.body) document.querySelector("#composer textarea, .links [data-row]")?.focus();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post" || "plain" in form.dataset) return;
  event.preventDefault();
  if (!form.ariaBusy && (!form.dataset.confirm || confirm(form.dataset.confirm))) send(form, event.submitter);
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
