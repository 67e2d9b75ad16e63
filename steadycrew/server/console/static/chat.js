// The chat: follows the stream of the reply that is under way.

import { parse, refresh, update } from "./live.js";
import { showTimes } from "./times.js";

const RETRY_MS = 2000;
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

document.addEventListener("refreshed", followReply);
document.addEventListener("visibilitychange", followReply);
followReply();
