// The chat: the box to write in, and the stream of the reply that is under way.

import { parse, refresh, update } from "./live.js";
import { showTimes } from "./times.js";

const RETRY_MS = 2000;
const composer = document.getElementById("composer");
// A session runs one turn at a time, so one stream is enough.
let stream = null;

function stopStream() {
  if (!stream) return;
  stream.source.close();
  stream.element.isStreaming = false;
  stream = null;
}

async function catchUp() {
  if (!(await refresh())) setTimeout(catchUp, RETRY_MS);
}

function followReply() {
  // A browser has only six connections to one server, so a tab in the background gives up its own.
  const element = document.hidden ? null : document.querySelector("[data-stream]");
  if (element === (stream?.element ?? null)) return;
  stopStream();
  if (!element) return;
  const source = new EventSource(element.dataset.stream);
  stream = { source, element };
  element.isStreaming = true;
  source.onmessage = ({ data }) => {
    const { html, ended } = JSON.parse(data);
    update(element, parse(html).body.firstElementChild);
    showTimes();
    if (element.querySelector(".prose, .approval")) document.querySelector("[data-no-worker]")?.remove();
    if (element.querySelector(".approval.open")) refresh(document.body.dataset.menu);
    if (!ended) return;
    document.getElementById("spoken").textContent = element.innerText;
    stopStream();
    catchUp();
  };
  source.onerror = () => {
    stopStream();
    setTimeout(catchUp, RETRY_MS);
  };
}

function setUpComposer() {
  const { message, files, key } = composer.elements;
  let chosen = [];

  function choose(list) {
    chosen = list;
    const transfer = new DataTransfer();
    for (const file of chosen) transfer.items.add(file);
    files.files = transfer.files;
    composer.querySelector(".chosen").replaceChildren(...chosen.map(chipFor));
  }

  function chipFor(file) {
    const chip = Object.assign(document.createElement("button"), { type: "button", className: "button" });
    chip.textContent = `${file.name} ×`;
    chip.ariaLabel = `Remove ${file.name}`;
    chip.onclick = () => choose(chosen.filter((one) => one !== file));
    return chip;
  }

  files.addEventListener("change", () => choose([...chosen, ...files.files]));
  message.addEventListener("keydown", (event) => {
    // On a phone, Enter is the only way to a new line, and the button is at hand.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(hover: none)").matches) return;
    event.preventDefault();
    if (message.value.trim() || chosen.length) composer.requestSubmit();
  });
  // A message that may have arrived is sent again just as it was. By then the page may show another question.
  let unconfirmed = null;
  composer.addEventListener("formdata", ({ formData }) => {
    if (unconfirmed?.text !== message.value) {
      unconfirmed = { text: message.value, questions: formData.getAll("question") };
    }
    formData.delete("question");
    for (const question of unconfirmed.questions) formData.append("question", question);
  });
  composer.addEventListener("refused", ({ detail: error }) => {
    if (["UsageError", "DecisionError"].includes(error.type)) unconfirmed = null;
  });
  composer.addEventListener("sent", ({ detail: sent }) => {
    unconfirmed = null;
    // Whatever was typed while the message was on its way stays.
    const text = sent.get("message");
    if (message.value.startsWith(text)) message.value = message.value.slice(text.length);
    key.value = crypto.getRandomValues(new Uint32Array(2)).join("-");
    choose([]);
    document.querySelector(".scroller").scrollTop = 0;
  });
}

document.addEventListener("refreshed", followReply);
document.addEventListener("visibilitychange", followReply);
if (composer) setUpComposer();
followReply();
