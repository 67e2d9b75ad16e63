// Drives the real @ag-ui/client for a test. Each line of input is a run, and each line of output its outcome.
// Arguments: the folder in which the package is installed, the address, the token, the thread's id.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [folder, url, token, threadId] = process.argv.slice(2);
const { HttpAgent } = createRequire(`${folder}/`)("@ag-ui/client");
const agent = new HttpAgent({ url, threadId, headers: { Authorization: `Bearer ${token}` } });

for await (const line of createInterface({ input: process.stdin })) {
  const { say, hangUpAt, ...parameters } = JSON.parse(line);
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  const events = [];
  let failure = null;
  const onEvent = ({ event }) => {
    events.push(event);
    if (event.type === hangUpAt) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => (failure = error.message));
  console.log(JSON.stringify({ events, failure, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
