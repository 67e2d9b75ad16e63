// The box in which a chat's messages are written. They go out one at a time, in the order they were typed.

import { post, showProblem } from "./forms.js";
import { refresh } from "./live.js";

const form = document.getElementById("composer");
const { message: box, files: picker } = form.elements;
const outbox = [];
const answered = new Set();
let chosen = [];
let isSending = false;
// The last message that was refused. It is back in the box.
let returned = null;

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function choose(files) {
  chosen = files;
  const chips = files.map((file) =>
    element("button", {
      type: "button",
      className: "button",
      textContent: `${file.name} ×`,
      ariaLabel: `Remove ${file.name}`,
      onclick: () => choose(chosen.filter((one) => one !== file)),
    }),
  );
  form.querySelector(".chosen").replaceChildren(...chips);
}

function showOutbox() {
  const bubbles = outbox.map(({ text }) => element("p", { className: "line hint", textContent: `Sending: ${text}` }));
  form.querySelector(".outbox").replaceChildren(...bubbles);
}

function take() {
  // One that may have arrived goes again just as it was, though the page may show another question by now.
  const isRepeat = returned?.mayHaveArrived && returned.text === box.value;
  const question = new FormData(form).getAll("question").find((id) => !answered.has(id));
  const fresh = { key: crypto.getRandomValues(new Uint32Array(2)).join("-"), question };
  const taken = { ...(isRepeat ? returned : fresh), text: box.value, files: chosen };
  answered.add(taken.question);
  box.value = "";
  choose([]);
  return taken;
}

function giveBack(refused, error) {
  returned = { ...refused, mayHaveArrived: !error.type || error.type === "ServerError" };
  answered.delete(refused.question);
  box.value = [refused.text, box.value].filter(Boolean).join("\n");
  choose([...refused.files, ...chosen]);
  showProblem(form, error);
}

function bodyOf({ text, files, key, question }) {
  const body = new FormData();
  const fields = { session_id: form.elements.session_id.value, message: text, key, ...(question && { question }) };
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  for (const file of files) body.append("files", file);
  return body;
}

/** Stops at one that is refused. Those behind it wait until that, or another in its place, has gone. */
async function sendAll() {
  isSending = true;
  showProblem(form, null);
  while (outbox.length && !returned) {
    const { location: address, error } = await post(form, bodyOf(outbox[0]));
    const done = outbox.shift();
    if (error) giveBack(done, error);
    else history.replaceState(null, "", address);
    showOutbox();
    document.querySelector(".scroller").scrollTop = 0;
    refresh();
  }
  isSending = false;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (box.value.trim() || chosen.length) outbox[returned ? "unshift" : "push"](take());
  returned = null;
  showOutbox();
  if (!isSending) sendAll();
});

picker.addEventListener("change", () => {
  choose([...chosen, ...picker.files]);
  picker.value = "";
});

box.addEventListener("keydown", (event) => {
  // On a phone, Enter is the only way to a new line, and the button is at hand.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(hover: none)").matches) return;
  event.preventDefault();
  form.requestSubmit();
});

addEventListener("beforeunload", (event) => outbox.length && event.preventDefault());
